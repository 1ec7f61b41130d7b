"""An island's part of the syncer's checkpoints."""

from collections.abc import Callable
from concurrent.futures import Future

from diloco_cli.errors import InputError
from diloco_cli.island.replica import Replica
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.participant.participant import Participant
from diloco_cli.protocol.participant.tasks import Store
from diloco_cli.train.trainer import Trainer
from diloco_cli.transport.framing import Outbox


class Keeper:
    def __init__(
        self, island: str, trainer: Trainer, replica: Replica, protocol: Participant, after_save: Callable[[], None]
    ) -> None:
        self._island, self._checkpoints, self._after_save = island, trainer.checkpoints, after_save
        self._trainer, self._replica, self._protocol = trainer, replica, protocol

    def store(self, task: Store, outbox: Outbox) -> None:
        snapshot = self._replica.with_payloads(task.snapshot) if task.snapshot else None

        def finish() -> None:
            if snapshot:
                self._checkpoints.save_snapshot(task.checkpoint, self._island, snapshot())
            self._after_save()

        def reply(saving: Future[None]) -> None:
            error = saving.exception()
            outbox.send(m.Saved(task.checkpoint, str(error)[:500] if error else None))

        self._trainer.save(task.checkpoint, self._island, snapshot is not None, then=finish).add_done_callback(reply)

    def restore(self, optimizer_state: m.SavedOptimizer | None, outbox: Outbox) -> dict[str, str | None]:
        """Returns where the optimizer state came from."""
        if optimizer_state is None:
            return self._start_fresh("no checkpoint has any")
        if problem := self._trainer.restore(
            optimizer_state.checkpoint, optimizer_state.island, optimizer_state.is_snapshot
        ):
            if optimizer_state.is_snapshot:
                raise InputError(problem)
            return self._start_fresh(problem)
        self._protocol.restored(optimizer_state)
        if optimizer_state.is_snapshot:
            snapshot = self._checkpoints.load_snapshot(optimizer_state.checkpoint, optimizer_state.island)
            self._replica.return_to(snapshot)
            self._protocol.return_to(snapshot)
            for contribution in snapshot.in_flight:
                outbox.send(contribution)
        return {"moments": optimizer_state.island, "checkpoint": optimizer_state.checkpoint}

    def _start_fresh(self, reason: str) -> dict[str, str | None]:
        self._protocol.warm_up()
        return {"moments": None, "reason": reason}
