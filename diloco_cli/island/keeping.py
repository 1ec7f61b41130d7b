"""An island's part of checkpoints. Saving happens on a thread of its own: a step never waits for the disk."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from diloco_cli.errors import InputError
from diloco_cli.island.replica import Replica
from diloco_cli.store.checkpoints import Arrays, Checkpoints
from diloco_cli.sync import messages as m
from diloco_cli.sync.participant import Participant
from diloco_cli.sync.tasks import Store
from diloco_cli.transport.queues import Outbox


class Keeper:
    def __init__(self, island: str, checkpoints: Checkpoints, replica: Replica, protocol: Participant) -> None:
        self._island, self._checkpoints = island, checkpoints
        self._replica, self._protocol = replica, protocol
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._saving: Future[None] | None = None

    def store(self, task: Store, outbox: Outbox) -> None:
        if self._saving and not self._saving.done():
            outbox.send(m.Saved(task.checkpoint, "it is still saving the one before"))
            return

        def reply(saving: Future[None]) -> None:
            error = saving.exception()
            outbox.send(m.Saved(task.checkpoint, str(error)[:500] if error else None))

        self._saving = self._thread.submit(self._save, task.checkpoint, self._replica.snapshot(task.place))
        self._saving.add_done_callback(reply)

    def restore(self, moments: m.Moments | None, outbox: Outbox) -> dict[str, str | None]:
        """Returns where the moments came from."""
        if moments and moments.is_cut:
            place, in_flight = self._replica.restore_cut(self._checkpoints.load(moments.checkpoint, moments.island))
            self._protocol.return_to(place)
            for contribution in in_flight:
                outbox.send(contribution)
        elif moments:
            try:
                self._replica.restore_moments(self._checkpoints.load(moments.checkpoint, moments.island))
            except InputError as error:
                return self._start_fresh(str(error))
        else:
            return self._start_fresh("no checkpoint has any")
        return {"moments": moments.island, "checkpoint": moments.checkpoint}

    def _start_fresh(self, reason: str) -> dict[str, str | None]:
        self._protocol.warm_up()
        return {"moments": None, "reason": reason}

    def _save(self, checkpoint: str, fetch: Callable[[], Arrays]) -> None:
        arrays = fetch()
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise ValueError("its state is not finite")
        self._checkpoints.save(checkpoint, self._island, arrays)
