"""An island's part of the syncer's checkpoints."""

from collections.abc import Callable
from concurrent.futures import Future

from diloco_cli.errors import InputError
from diloco_cli.island.replica import Replica
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.participant.participant import Participant
from diloco_cli.protocol.participant.tasks import Store
from diloco_cli.train.trainer import Training
from diloco_cli.transport.framing import Outbox


class Keeper:
    def __init__(
        self, island: str, training: Training, replica: Replica, protocol: Participant, after_save: Callable[[], None]
    ) -> None:
        self._island, self._checkpoints, self._after_save = island, training.checkpoints, after_save
        self._training, self._replica, self._protocol = training, replica, protocol

    def store(self, task: Store, outbox: Outbox) -> None:
        place = self._replica.with_payloads(task.place) if task.place else None

        def finish() -> None:
            if place:
                self._checkpoints.save_place(task.checkpoint, self._island, place())
            self._after_save()

        def reply(saving: Future[None]) -> None:
            error = saving.exception()
            outbox.send(m.Saved(task.checkpoint, str(error)[:500] if error else None))

        self._training.save(task.checkpoint, self._island, place is not None, then=finish).add_done_callback(reply)

    def restore(self, moments: m.Moments | None, outbox: Outbox) -> dict[str, str | None]:
        """Returns where the moments came from."""
        if moments is None:
            return self._start_fresh("no checkpoint has any")
        if problem := self._training.restore(moments.checkpoint, moments.island, moments.is_cut):
            if moments.is_cut:
                raise InputError(problem)
            return self._start_fresh(problem)
        self._protocol.restored(moments)
        if moments.is_cut:
            place = self._checkpoints.load_place(moments.checkpoint, moments.island)
            self._replica.return_to(place)
            self._protocol.return_to(place)
            for contribution in place.in_flight:
                outbox.send(contribution)
        return {"moments": moments.island, "checkpoint": moments.checkpoint}

    def _start_fresh(self, reason: str) -> dict[str, str | None]:
        self._protocol.warm_up()
        return {"moments": None, "reason": reason}
