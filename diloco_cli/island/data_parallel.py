"""`method=data_parallel`: one runtime, whose first host also does the little that is left of the syncer's job."""

import math
import time
from collections.abc import Callable
from concurrent import futures

from diloco_cli.algorithm.fragments import Layout
from diloco_cli.algorithm.lr_schedule import learning_rates
from diloco_cli.errors import InputError
from diloco_cli.protocol.actions import Stop
from diloco_cli.protocol.coordinator.checkpointing import CheckpointPolicy
from diloco_cli.protocol.coordinator.evaluation import is_evaluation_due, outcome_of_evaluation
from diloco_cli.protocol.state import CoordinatorState
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.checkpoints import CheckpointManifest, model_hash
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.events import EventWriter
from diloco_cli.store.leader_lease import Leadership
from diloco_cli.store.summary import end_run
from diloco_cli.train.trainer import Trainer

_POLL_SECONDS = 0.1  # how soon a request to stop is noticed


class DataParallel:
    """Data and schedule follow from the tokens used, so a run that rolls back repeats itself exactly."""

    def __init__(
        self, run: RunDirectory, spec: RunSpec, name: str, trainer: Trainer, events: EventWriter, lead: Leadership
    ) -> None:
        self._run, self._spec, self._name, self._events, self._leadership = run, spec, name, events, lead
        self._trainer, self._checkpoints, self._shape = trainer, trainer.checkpoints, trainer.state.shape
        self._layout = Layout.of(trainer.state.programs.abstract_model.weights, 1)
        self._policy = CheckpointPolicy(spec.checkpoint.every_seconds, lead.epoch, events.record)
        self._step = self._tokens = 0
        self._learning_rate = learning_rates(spec)
        self._saving: tuple[str, futures.Future[None]] | None = None

    def train(self, stop_requested: Callable[[], Stop | None]) -> Stop | None:
        """Returns how the run ended, or None if this runtime was preempted."""
        self._begin()
        stop, poll_due = None, 0.0
        while not (stop or self._trainer.hosts.must_leave):
            self._leadership.check()
            stop = self._advance()
            if not stop and time.monotonic() >= poll_due:
                stop, poll_due = stop_requested(), time.monotonic() + _POLL_SECONDS
        self._trainer.follow_profile(None)
        self._await_save()
        if stop is None or stop.save:
            self._save()
            self._await_save()
        if stop := stop or stop_requested():
            self._end(stop := self._policy.outcome_of(stop))
        return stop

    def _begin(self) -> None:
        checkpoint, manifest = self._checkpoints.newest() or (None, None)
        if checkpoint and manifest:
            if problem := self._trainer.restore(checkpoint, self._name, True):
                raise InputError(problem)
            self._step, self._tokens = manifest.state.steps[self._name], manifest.state.tokens
        origin = {"epoch": self._leadership.epoch, "source": "checkpoint" if checkpoint else "seed"}
        self._events.record("training_began", **origin, checkpoint=checkpoint, round=self._step, tokens=self._tokens)
        self._record("island_joined", devices=self._shape.devices, extra=False, replaces=None, training=1)
        self._policy.schedule(time.monotonic())

    def _advance(self) -> Stop | None:
        spec, budget = self._spec, self._spec.budget
        if self._tokens >= budget:
            return self._evaluate(final=True)
        if self._saving and self._saving[1].done():
            self._await_save()
        if failure := self._policy.failure:
            return Stop("failed", failure, save=False)
        if (boundary := time.monotonic()) >= self._policy.due:
            self._save()

        before, first, size = self._tokens, self._tokens // spec.train.seq_len, self._shape.batch_size
        self._step += 1
        self._tokens += size * spec.train.seq_len
        rate = self._learning_rate(min(1.0, self._tokens / budget))
        positions = range(first, first + 2 * size)
        self._trainer.follow_profile(self._step)
        step = self._trainer.step(positions[:size], positions[size:], rate, boundary)
        self._record("step", step=self._step, **step)
        if not math.isfinite(step["loss"]):
            return Stop("failed", f"training diverged: the loss is {step['loss']}", save=False)
        return self._evaluate(final=False) if is_evaluation_due(before, self._tokens, spec.eval.count, budget) else None

    def _evaluate(self, final: bool) -> Stop | None:
        self._record("evaluating")
        loss, by_set = next(filter(None, self._trainer.evaluate()))
        self._events.record("eval", loss=loss, sets=by_set, tokens=self._tokens, by=self._name, final=final)
        return outcome_of_evaluation(loss) if final or not math.isfinite(loss) else None

    def _save(self) -> None:
        name, state = self._policy.take_name(), CoordinatorState(tokens=self._tokens, steps={self._name: self._step})

        def publish() -> None:
            self._leadership.confirm()
            self._checkpoints.publish(name, CheckpointManifest(self._layout.tensors, (), {}, (self._name,), state))
            self._checkpoints.prune(self._spec.checkpoint.keep, up_to=name)
            self._events.record("checkpoint", name=name, round=state.steps[self._name], tokens=state.tokens)

        self._saving = name, self._trainer.save(name, self._name, True, then=publish)

    def _await_save(self) -> None:
        if self._saving is None:
            return
        (name, saving), self._saving = self._saving, None
        deadline = time.monotonic() + self._spec.failure.progress_seconds
        while futures.wait([saving], timeout=1).not_done and time.monotonic() < deadline:
            self._trainer.hosts.pause()
        error = saving.exception() if saving.done() else "it is past failure.progress_seconds"
        self._policy.failed(name, str(error)) if error else self._policy.errors.clear()
        self._policy.schedule(time.monotonic())

    def _end(self, stop: Stop) -> None:
        model = self._checkpoints.load_parameters() if stop.save and not self._policy.errors else None
        digest = model and model_hash({name: [whole] for name, whole in model.items()})
        self._leadership.confirm()
        figures = {"parameters": sum(self._layout.parameters), "model_hash": digest, "repeated_tokens": 0}
        end_run(self._run, self._spec, self._events, stop, **figures)

    def _record(self, event: str, **fields: object) -> None:
        self._events.record(event, island=self._name, **fields)
