"""`method=data_parallel`: one runtime, whose first host also does the little that is left of the syncer's job."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path
from typing import NamedTuple

from diloco_cli.algorithm.fragments import Layout
from diloco_cli.algorithm.lr_schedule import learning_rates
from diloco_cli.data.eval_sets import EvalLoss
from diloco_cli.data.manifest import MANIFEST
from diloco_cli.errors import InputError, TokensLost
from diloco_cli.protocol.actions import FINISHED, RollBack, Stop
from diloco_cli.protocol.coordinator.checkpointing import CheckpointPolicy
from diloco_cli.protocol.coordinator.evaluation import is_evaluation_due
from diloco_cli.protocol.coordinator.health.loss_watch import DivergencePolicy
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.protocol.state import CoordinatorState
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.checkpointing.checkpoints import CheckpointManifest
from diloco_cli.store.checkpointing.recovery import Recovery
from diloco_cli.store.checkpointing.saved_model import SavedModel, model_hash
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.location import is_url
from diloco_cli.store.history.events import EventWriter
from diloco_cli.store.history.summary import end_run
from diloco_cli.store.leader_lease import Leadership
from diloco_cli.train.trainer import Trainer

_POLL_SECONDS = 0.1  # how soon a request to stop is noticed
# A rollback skips this many further steps of data. Bad data may go on, and islands would have leased about as much.
_STEPS_SKIPPED_AHEAD = 256


class _Save(NamedTuple):
    """A checkpoint that is being written."""

    name: str
    state: CoordinatorState
    writing: futures.Future[None]


class DataParallel:
    """The training loop of a data-parallel run, with its checkpoints, evaluations and rollbacks.

    Data and schedule follow from the tokens used, so a run that is restarted repeats itself exactly.
    """

    def __init__(
        self, run: RunDirectory, spec: RunSpec, name: str, trainer: Trainer, events: EventWriter, lead: Leadership
    ) -> None:
        self._run = run
        self._spec = spec
        self._name = name
        self._events = events
        self._leadership = lead
        self._trainer = trainer
        self._checkpoints = trainer.checkpoints
        self._shape = trainer.state.shape
        self._layout = Layout.of(trainer.state.programs.abstract_model.weights, 1)
        settings = ProtocolSettings(spec)
        self._policy = CheckpointPolicy(settings, lead.epoch, events.record)
        self._recovery = Recovery(run, events.record)

        start = self._recovery.starting_point()
        state = start.state
        rollbacks = start.interventions.rollbacks
        self._checkpoint = start.checkpoint
        self._step = state.steps.get(name, 0)
        self._tokens = state.tokens
        self._skipped_blocks = state.skipped_blocks
        self._divergence = DivergencePolicy(settings, 1, state, rollbacks)
        self._learning_rate = learning_rates(spec)
        self._highest_rate = spec.optimizer.lr if rollbacks else math.inf
        self._saving: _Save | None = None
        self._evaluation: Iterator[EvalLoss | None] | None = None  # the one that is under way
        self._sign_of_life_due = 0.0

    def train(self, stop_requested: Callable[[], Stop | None]) -> Stop | RollBack | None:
        """Trains, and returns how the run has ended.

        After a `RollBack`, or after None, which stands for a preemption, a new runtime has to go on with the run.
        """
        self._begin()
        stop: Stop | RollBack | None = None
        poll_due = 0.0
        while not (stop or self._trainer.hosts.must_leave):
            self._leadership.check()
            stop = self._advance()
            if not stop and time.monotonic() >= poll_due:
                stop = stop_requested()
                poll_due = time.monotonic() + _POLL_SECONDS

        self._trainer.follow_profile(None)
        self._await_save()
        if isinstance(stop, RollBack):
            self._leadership.confirm()
            self._recovery.roll_back(stop, self._leadership.epoch)
            return stop
        if stop is None or stop.save:
            self._save_last(keeps_trying=stop is not None)
        stop = stop or stop_requested()
        if stop:
            stop = self._policy.outcome_of(stop)
            self._end(stop)
        return stop

    @property
    def _position(self) -> int:
        """The position in the data's order of the next sequence to train on."""
        return self._tokens // self._spec.train.seq_len + round(self._skipped_blocks * self._spec.data.block_size)

    def _begin(self) -> None:
        """Restores the checkpoint, if there is one, and records that training has begun."""
        checkpoint = self._checkpoint
        if checkpoint:
            with_params = True  # passed by position, since the other hosts get no keyword arguments
            problem = self._trainer.restore(checkpoint, self._name, with_params)
            if problem:
                raise InputError(problem)
        self._events.record(
            "training_began",
            epoch=self._leadership.epoch,
            source="checkpoint" if checkpoint else "seed",
            checkpoint=checkpoint,
            round=self._step,
            tokens=self._tokens,
        )
        self._record("island_joined", devices=self._shape.devices, extra=False, replaces=None, training=1)
        self._policy.schedule(time.monotonic())

    def _advance(self) -> Stop | RollBack | None:
        """Takes one step with any checkpoint that is due, or a turn of an evaluation. Returns None to go on."""
        if self._tokens >= self._spec.budget and not self._evaluation:
            self._evaluation = self._trainer.evaluate()
        if self._evaluation:
            return self._evaluate(self._evaluation)
        if self._saving and self._saving.writing.done():
            self._await_save()
        failure = self._policy.failure
        if failure:
            return Stop("failed", failure, save=False)
        failure = self._loss_of_tokens()
        if failure:
            return Stop("failed", failure)

        boundary = time.monotonic()
        if self._policy.is_due(boundary, self._tokens):
            self._save()
        return self._take_step(boundary)

    def _take_step(self, boundary: float) -> Stop | RollBack | None:
        """Trains on the next batch, and begins any evaluation that is due. Returns what to do after a divergence."""
        spec = self._spec
        budget = spec.budget
        tokens_before = self._tokens
        batch_size = self._shape.batch_size
        positions = range(self._position, self._position + batch_size)
        upcoming = range(positions.stop, positions.stop + batch_size)

        self._step += 1
        self._tokens += batch_size * spec.train.seq_len
        rate = min(self._learning_rate(min(1.0, self._tokens / budget)), self._highest_rate)
        self._trainer.follow_profile(self._step)
        metrics = self._trainer.step(positions, upcoming, rate, boundary)
        self._record("step", step=self._step, **metrics)

        loss = metrics["loss"]
        watch = self._divergence.watch
        if not math.isfinite(loss):
            return self._diverge(f"the loss is {loss}")
        if watch.stepped(loss, self._tokens):
            return self._diverge(str(watch.finding))
        if is_evaluation_due(tokens_before, self._tokens, spec.eval.count, budget):
            self._evaluation = self._trainer.evaluate()
        return None

    def _loss_of_tokens(self) -> str | None:
        """Returns the reason to fail the run if a folder of prepared tokens is gone.

        It is called before each step, since hosts that find their tokens gone inside one can no longer save together.
        """
        for folder in self._spec.data.prepared:
            if not is_url(folder) and not Path(folder, MANIFEST).exists():
                return TokensLost(f"{folder} was removed").reason
        return None

    def _evaluate(self, evaluation: Iterator[EvalLoss | None]) -> Stop | RollBack | None:
        """Takes one turn of the evaluation. Returns what to do if it shows that the run is over or has diverged."""
        result = next(evaluation)
        if result is None:
            # Tasks may take so long that the island would seem stuck.
            if time.monotonic() >= self._sign_of_life_due:
                self._record("evaluating")
                self._sign_of_life_due = time.monotonic() + self._spec.failure.heartbeat_seconds / 4
            return None

        self._evaluation = None
        loss, by_set, metrics, scores = result
        is_final = self._tokens >= self._spec.budget
        figures = {"loss": loss, "sets": by_set, "metrics": metrics, "scores": dict(scores)}
        self._events.record("eval", **figures, tokens=self._tokens, by=self._name, final=is_final)
        self._policy.evaluated(loss)
        finding = self._divergence.watch.evaluated(loss, self._tokens)
        if finding:
            return self._diverge(finding)
        return FINISHED if is_final else None

    def _diverge(self, reason: str) -> Stop | RollBack:
        """Returns the response to a divergence: to stop, or to roll back and go on with data from further ahead."""
        position_ahead = self._position + _STEPS_SKIPPED_AHEAD * self._shape.batch_size
        frontier = position_ahead // self._spec.data.block_size
        return self._divergence.response(reason, frontier)

    def _save_last(self, keeps_trying: bool) -> None:
        """Saves the last checkpoint and waits for it. With `keeps_trying`, it retries until the policy gives up."""
        self._save(is_last=True)
        self._await_save()
        while keeps_trying and self._policy.errors and not self._policy.failure:
            self._leadership.check()
            self._trainer.hosts.pause()
            time.sleep(_POLL_SECONDS)
            if time.monotonic() >= self._policy.due:
                self._save(is_last=True)
                self._await_save()

    def _save(self, is_last: bool = False) -> None:
        """Starts a checkpoint, which another thread writes and then publishes."""
        name, state = self._policy.take(
            CoordinatorState(
                tokens=self._tokens,
                steps={self._name: self._step},
                frontier=self._position // self._spec.data.block_size,
                skipped_blocks=self._skipped_blocks,
                losses=self._divergence.watch.record(self._tokens if is_last else None),
            )
        )

        def publish() -> None:
            self._leadership.confirm()
            manifest = CheckpointManifest(
                self._layout.tensors, revisions=(), parts={}, islands=(self._name,), state=state
            )
            self._checkpoints.publish(name, manifest)
            self._checkpoints.prune(self._spec.checkpoint, up_to=name)

        with_params = True  # passed by position, since the other hosts get no keyword arguments
        writing = self._trainer.save(name, self._name, with_params, then=publish)
        self._saving = _Save(name, state, writing)

    def _await_save(self) -> None:
        """Waits for the checkpoint that is being written, if there is one, and tells the policy how it went."""
        if self._saving is None:
            return
        name, state, writing = self._saving
        self._saving = None
        deadline = time.monotonic() + self._spec.failure.progress_seconds
        while futures.wait([writing], timeout=1).not_done and time.monotonic() < deadline:
            self._trainer.hosts.pause()
        error = writing.exception() if writing.done() else "it is past failure.progress_seconds"
        if error:
            self._policy.failed(name, str(error), time.monotonic())
        else:
            self._policy.succeeded(name, state, state.steps[self._name])
        self._policy.schedule(time.monotonic())

    def _end(self, stop: Stop) -> None:
        """Records the end of the run, with a hash of the model if the last checkpoint was saved."""
        digest = None
        if stop.save and not self._policy.errors:
            model = SavedModel(self._run).parameters()
            digest = model_hash({name: [tensor] for name, tensor in model.items()})
        self._leadership.confirm()
        end_run(self._run, self._spec, self._events, stop, parameters=sum(self._layout.parameters), model_hash=digest)

    def _record(self, event: str, **fields: object) -> None:
        self._events.record(event, island=self._name, **fields)
