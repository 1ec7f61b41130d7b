"""Carries out the participant's tasks on an island's model, in a real run and in a virtual one alike."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Protocol

from msgspec.structs import replace

from diloco_cli.data.eval_sets import EvalLoss
from diloco_cli.errors import InputError
from diloco_cli.island.anchors import Anchors
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.participant import tasks
from diloco_cli.protocol.participant.participant import Participant
from diloco_cli.protocol.state import IslandSnapshot
from diloco_cli.train.trainer import Trainer

Checksum = Callable[[], int]  # waits for the devices, which have begun to compute it
Reply = Callable[[m.ToSyncer], None]
_MAX_ERROR_CHARACTERS = 500


class Surroundings(Protocol):
    """What differs between a real island and a virtual one: how messages and payloads travel, and what takes time."""

    def send(self, message: m.ToSyncer) -> None: ...

    def reply_later(self) -> Reply:
        """Returns a function that sends on the present connection, even once there is a newer one."""

    def contribute(self, header: m.Contribution) -> None:
        """Sends the header with the fragment's outer gradient."""

    def upload(self, header: m.Copy) -> None:
        """Sends the header with the fragment's anchor."""

    def resend(self, saved: m.SavedOptimizer, in_flight: Sequence[m.Contribution]) -> None:
        """Sends the contributions that a snapshot had in flight."""

    def overwrite(self, task: tasks.Overwrite) -> Checksum:
        """Finds the task's payload, and applies it to the anchor."""

    def reload(self, fragment: int) -> Checksum:
        """Takes up the anchor that an earlier incarnation has left."""

    def read_checkpoint(self, order: m.ReadCheckpoint) -> None: ...

    def finish_save(self) -> None:
        """Is called on the saving thread, once the island's part of a checkpoint is written."""

    def when_saved(self, saving: Future[None], then: Callable[[Future[None]], None]) -> None: ...

    def record(self, event: str, **fields: object) -> None: ...


class IslandModel:
    """Turns the participant's tasks into calls on the trainer, the anchors and the surroundings.

    Only the step thread calls these methods.
    """

    def __init__(
        self, name: str, trainer: Trainer, anchors: Anchors, protocol: Participant, surroundings: Surroundings
    ) -> None:
        self._name = name
        self._trainer = trainer
        self._anchors = anchors
        self._protocol = protocol
        self._surroundings = surroundings
        self._unverified: dict[int, tuple[Checksum, int]] = {}  # by fragment: its checksum, and the right one
        self._evaluation: tuple[int, Iterator[EvalLoss | None], Reply] | None = None
        self.dismissal: m.Exit | None = None

    def carry_out(self, to_do: Iterable[tasks.Task]) -> None:
        surroundings = self._surroundings
        for task in to_do:
            match task:
                case m.Contribution(steps=steps) if steps:
                    surroundings.contribute(task)
                case m.Copy():
                    self._upload(task)
                case tasks.Overwrite(fragment, revision=revision):
                    self._unverified[fragment] = surroundings.overwrite(task), revision.checksum
                case m.Reload(fragment, revision):
                    self._unverified[fragment] = surroundings.reload(fragment), revision.checksum
                case m.ReadCheckpoint():
                    surroundings.read_checkpoint(task)
                case tasks.Store(checkpoint, snapshot):
                    self._store(checkpoint, snapshot)
                case tasks.Restore(optimizer_state):
                    self._restore(optimizer_state)
                case m.Evaluate(ticket):
                    results = self._trainer.evaluate()
                    self._evaluation = ticket, results, surroundings.reply_later()
                case m.Reset():
                    self._anchors.reset()
                    surroundings.record("island_reset")
                case m.Exit():
                    self.dismissal = task
                case _:
                    surroundings.send(task)

    def verify_anchors(self) -> None:
        """Checks the anchors that have changed. Call it before anything of a later step can be sent."""
        unverified = self._unverified
        self._unverified = {}
        for fragment, (checksum, expected) in unverified.items():
            if checksum() != expected:
                self.carry_out(self._protocol.invalidate(fragment))

    @property
    def is_evaluating(self) -> bool:
        return self._evaluation is not None

    def evaluate_next_batch(self) -> None:
        """Takes one batch at a time, so that the island can go on answering rounds."""
        assert self._evaluation
        ticket, results, reply = self._evaluation
        result = next(results)
        if result is not None:
            reply(m.Evaluated(ticket, result.loss, result.by_set, result.metrics, dict(result.scores)))
            self._evaluation = None

    def _upload(self, header: m.Copy) -> None:
        """Sends the anchor if it still has the checksum that the header names, and else declares it invalid."""
        if self._anchors.checksum(header.fragment) == header.revision.checksum:
            self._surroundings.upload(header)
        else:
            self.carry_out(self._protocol.invalidate(header.fragment))

    def _store(self, checkpoint: str, snapshot: IslandSnapshot | None) -> None:
        """Starts saving the island's part of a checkpoint, and tells the syncer once that is done or has failed."""
        reply = self._surroundings.reply_later()
        completions = [self._completing(header) for header in snapshot.in_flight] if snapshot else []

        def finish() -> None:
            if snapshot:
                in_flight = tuple(complete() for complete in completions)
                self._trainer.checkpoints.save_snapshot(checkpoint, self._name, replace(snapshot, in_flight=in_flight))
            self._surroundings.finish_save()

        def report(saving: Future[None]) -> None:
            error = saving.exception()
            reply(m.Saved(checkpoint, str(error)[:_MAX_ERROR_CHARACTERS] if error else None))

        saving = self._trainer.save(checkpoint, self._name, snapshot is not None, then=finish)
        self._surroundings.when_saved(saving, report)

    def _completing(self, header: m.Contribution) -> Callable[[], m.Contribution]:
        """Returns a function that waits for the payload to leave the devices. Call it off the step thread."""
        if header.payload or not header.steps:
            return lambda: header
        fetch = self._anchors.last_contribution(self._anchors.layout.fragment_of(header.round))
        return lambda: replace(header, **fetch()._asdict())

    def _restore(self, saved: m.SavedOptimizer | None) -> None:
        """Loads the optimizer's saved state, or starts it fresh if there is none or it cannot be loaded."""
        if saved is None:
            self._start_fresh("no checkpoint has any")
            return
        is_own = saved.island == self._name
        problem = self._trainer.restore(saved.checkpoint, saved.island, saved.is_snapshot, is_own)
        if problem and saved.is_snapshot:  # a snapshot promises an exact resume
            raise InputError(problem)
        if problem:
            self._start_fresh(problem)
            return
        if saved.is_snapshot:
            snapshot = self._trainer.checkpoints.load_snapshot(saved.checkpoint, saved.island)
            self._protocol.restored(saved, snapshot)
            self._surroundings.resend(saved, list(self._protocol.in_flight.values()))
        else:
            self._protocol.restored(saved)
        self._surroundings.record("island_restored", moments=saved.island, checkpoint=saved.checkpoint)

    def _start_fresh(self, reason: str) -> None:
        self._protocol.warm_up()
        self._surroundings.record("island_restored", moments=None, reason=reason)
