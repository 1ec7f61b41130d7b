"""The syncer of a run with one shard: both state machines in one process, joined directly."""

from collections.abc import Iterable

from diloco_cli.protocol import actions as act
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.coordinator.coordinator import Coordinator
from diloco_cli.protocol.shard import messages as sm
from diloco_cli.protocol.shard.jobs import Job, JobDone
from diloco_cli.protocol.shard.shard import SyncerShard

SyncerEvent = act.Event | act.RowsReceived | JobDone
SyncerAction = act.Action | Job

_OWN_SHARD = 2**62  # the connection number by which the coordinator knows the shard in its own process


def as_received(connection: int, message: m.ToSyncer) -> list[SyncerEvent]:
    """Returns the events of a message that has come with all of its payload: the shard's, then the coordinator's."""
    if isinstance(message, m.Contribution | m.Copy) and m.has_payload(message):
        return [act.RowsReceived(connection, message), act.Received(connection, m.without_payload(message))]
    return [act.Received(connection, message)]


class CoordinatorWithShard:
    """Passes messages between a coordinator and its only shard, for one epoch.

    A message to an island comes out once, with the shard's payload in it.
    """

    def __init__(self, coordinator: Coordinator, shard: SyncerShard) -> None:
        self._coordinator = coordinator
        self._shard = shard
        self._for_coordinator: list[act.Event] = [act.Received(_OWN_SHARD, shard.connect())]

    def handle(self, events: Iterable[SyncerEvent], now: float) -> list[SyncerAction]:
        """Runs both machines until they have nothing more to tell each other, and returns the driver's actions."""
        actions: list[SyncerAction] = []
        for event in events:
            if isinstance(event, act.RowsReceived | JobDone):
                self._tell_shard(event, actions)
            else:
                self._for_coordinator.append(event)

        while True:
            happened = self._for_coordinator
            self._for_coordinator = []
            for action in self._coordinator.handle(happened, now):
                match action:
                    case act.Send(_, order) if isinstance(order, sm.Order):
                        self._tell_shard(order, actions)
                    case act.Send(_, message) if m.has_payload(message):
                        pass  # the shard sends the same header with the payload
                    case act.Send(connection) | act.Disconnect(connection) if connection == _OWN_SHARD:
                        pass  # there is no real connection to act on
                    case _:
                        actions.append(action)
            if not self._for_coordinator:
                return actions

    def _tell_shard(self, event: sm.Order | act.RowsReceived | JobDone, actions: list[SyncerAction]) -> None:
        """Hands the shard an event. Its replies are queued for the coordinator, and the rest is added to `actions`."""
        for output in self._shard.handle(event):
            if isinstance(output, sm.FromShard):
                self._for_coordinator.append(act.Received(_OWN_SHARD, output))
            else:
                actions.append(output)
