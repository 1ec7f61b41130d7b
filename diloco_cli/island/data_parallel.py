"""`method=data_parallel`: one runtime, whose first host also does the little that is left of the syncer's job."""

import functools
import math
import time
from collections.abc import Callable
from concurrent import futures

from diloco_cli.algorithm.fragments import Layout
from diloco_cli.algorithm.lr_schedule import learning_rate
from diloco_cli.errors import InputError
from diloco_cli.protocol.actions import Stop
from diloco_cli.protocol.coordinator.checkpointing import checkpoint_name
from diloco_cli.protocol.coordinator.coordinator import MAX_FAILED_CHECKPOINTS
from diloco_cli.protocol.state import CoordinatorState
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.checkpoints import CheckpointManifest, Checkpoints, model_hash
from diloco_cli.store.events import EventWriter
from diloco_cli.store.leader_lease import Leadership
from diloco_cli.train.state import TrainState
from diloco_cli.train.trainer import Trainer, follow_profile, take_step

_POLL_SECONDS = 0.1  # how soon a request to stop is noticed


class DataParallel:
    """Data and schedule follow from the tokens used, so a run that rolls back repeats itself exactly."""

    def __init__(
        self,
        spec: RunSpec,
        name: str,
        train_state: TrainState,
        trainer: Trainer,
        checkpoints: Checkpoints,
        events: EventWriter,
    ) -> None:
        self._spec, self._name, self._shape, self._hosts = spec, name, train_state.shape, trainer.hosts
        self._checkpoints, self._events = checkpoints, events
        self._layout = Layout.of(train_state.programs.abstract_model.weights, 1)
        self._trainer = trainer
        self._step = self._tokens = self._serial = 0
        self._saving: futures.Future[None] | None = None
        self._saving_name = ""
        self._save_due = math.inf
        self._errors: list[str] = []  # of the saves since the last that succeeded

    def train(self, leadership: Leadership, stop_requested: Callable[[], Stop | None]) -> Stop | None:
        """Returns how the run ended, or None if this runtime was preempted."""
        self._begin(leadership.epoch)
        stop, poll_due = None, 0.0
        while not (stop or self._hosts.must_leave):
            leadership.check()
            stop = self._advance(leadership)
            if not stop and time.monotonic() >= poll_due:
                stop, poll_due = stop_requested(), time.monotonic() + _POLL_SECONDS
        follow_profile(self._spec, self._trainer, None)
        self._await_save()
        if stop is None or stop.save:
            self._save(leadership)
            self._await_save()
        if (stop := stop or stop_requested()) is None:
            return None
        if self._errors and stop.state != "failed":
            stop = Stop("failed", f"the last checkpoint could not be saved: {self._errors[-1]}")
        self._record_end(stop, leadership)
        return stop

    def _begin(self, epoch: int) -> None:
        checkpoint, manifest = next(reversed(self._checkpoints.complete().items()), (None, None))
        if checkpoint and manifest:
            if problem := self._trainer.restore(checkpoint, self._name, True):
                raise InputError(problem)
            self._step, self._tokens = manifest.state.steps[self._name], manifest.state.tokens
        source = "checkpoint" if checkpoint else "seed"
        self._events.record(
            "training_began", epoch=epoch, source=source, checkpoint=checkpoint, round=self._step, tokens=self._tokens
        )
        self._record("island_joined", devices=self._shape.devices, extra=False, replaces=None, training=1)
        self._save_due = time.monotonic() + self._spec.checkpoint.every_seconds

    def _advance(self, leadership: Leadership) -> Stop | None:
        spec, budget = self._spec, self._spec.budget
        if self._tokens >= budget:
            return self._evaluate(final=True) or Stop("finished", "the budget is used")
        if self._saving and self._saving.done():
            self._await_save()
        if len(self._errors) >= MAX_FAILED_CHECKPOINTS:
            return Stop("failed", f"checkpoints cannot be saved: {self._errors[-1]}", save=False)
        boundary = time.monotonic()
        if boundary >= self._save_due:
            self._save(leadership)

        before, first, size = self._tokens, self._tokens // spec.train.seq_len, self._shape.batch_size
        self._step += 1
        self._tokens += size * spec.train.seq_len
        rate = learning_rate(spec.optimizer, min(1.0, self._tokens / budget))
        positions = range(first, first + 2 * size)
        follow_profile(spec, self._trainer, self._step)
        step = take_step(spec, self._trainer, positions[:size], positions[size:], rate, boundary)
        self._record("step", step=self._step, **step)
        if not math.isfinite(step["loss"]):
            return Stop("failed", f"training diverged: the loss is {step['loss']}", save=False)
        marks = [tokens * spec.eval.count // budget for tokens in (before, self._tokens)]
        return self._evaluate(final=False) if marks[0] < marks[1] < spec.eval.count else None

    def _evaluate(self, final: bool) -> Stop | None:
        self._record("evaluating")
        *_, loss = self._trainer.evaluate()
        self._events.record("eval", loss=loss, tokens=self._tokens, by=self._name, final=final)
        return None if math.isfinite(loss) else Stop("failed", f"training diverged: the held-out loss is {loss}", False)

    def _save(self, leadership: Leadership) -> None:
        self._serial += 1
        name = self._saving_name = checkpoint_name(leadership.epoch, self._serial)
        state = CoordinatorState(tokens=self._tokens, steps={self._name: self._step})
        publish = functools.partial(self._publish, leadership, name, state)
        self._saving, self._save_due = self._trainer.save(name, self._name, True, then=publish), math.inf

    def _publish(self, leadership: Leadership, name: str, state: CoordinatorState) -> None:
        leadership.confirm()
        self._checkpoints.publish(name, CheckpointManifest(self._layout.tensors, (), {}, (self._name,), state))
        self._checkpoints.prune(self._spec.checkpoint.keep, up_to=name)
        self._events.record("checkpoint", name=name, round=state.steps[self._name], tokens=state.tokens)

    def _await_save(self) -> None:
        if self._saving is None:
            return
        deadline = time.monotonic() + self._spec.failure.progress_seconds
        while futures.wait([self._saving], timeout=1).not_done and time.monotonic() < deadline:
            self._hosts.pause()
        error = self._saving.exception() if self._saving.done() else "it is past failure.progress_seconds"
        self._errors = [*self._errors, str(error)] if error else []
        if error:
            self._events.record("checkpoint_failed", name=self._saving_name, error=str(error))
        self._saving, self._save_due = None, time.monotonic() + self._spec.checkpoint.every_seconds

    def _record_end(self, stop: Stop, leadership: Leadership) -> None:
        is_saved = stop.save and not self._errors
        model = self._checkpoints.load_parameters() if is_saved else None
        leadership.confirm()
        self._events.record(
            "run_end",
            state=stop.state,
            reason=stop.reason,
            parameters=sum(self._layout.parameters),
            model_hash=model_hash({name: [whole] for name, whole in model.items()}) if model else None,
            repeated_tokens=0,
        )

    def _record(self, event: str, **fields: object) -> None:
        self._events.record(event, island=self._name, **fields)
