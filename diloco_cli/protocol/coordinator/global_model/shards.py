"""The coordinator's dealings with its shards. To the rest of the coordinator, they look like a single shard."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import replace

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.actions import ActionQueue, Disconnect, LinkTimes, NextEpoch, Send
from diloco_cli.protocol.coordinator.membership import Member, disagreement, earliest_deadline, why_overdue
from diloco_cli.protocol.ordering import DeliveryQueue
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.protocol.shard import messages as sm
from diloco_cli.spec.topology import shard_name

Reply = TypeVar("Reply", sm.RowsAdopted, sm.RowsMerged, sm.RowsSaved)
_REPLIES: dict[type, type] = {sm.Adopt: sm.RowsAdopted, sm.MergeRound: sm.RowsMerged, sm.SaveRows: sm.RowsSaved}


@dataclass(eq=False)
class ConnectedShard:
    """A shard, for as long as one connection lasts."""

    hello: sm.ShardHello
    connection: int
    heard: float  # when it last sent anything
    # The replies that it owes, and since when. They are kept by kind, since merges go on while a save hangs.
    owed: Counter[type] = field(default_factory=Counter)
    owed_since: dict[type, float] = field(default_factory=dict)

    @property
    def progressed(self) -> float:
        """The time since which the shard has kept the coordinator waiting. It is infinite if the shard owes nothing."""
        return min((self.owed_since[kind] for kind, count in self.owed.items() if count), default=math.inf)

    @property
    def name(self) -> str:
        return shard_name(self.hello.shard)


@dataclass
class _Uplink:
    """Holds one island's messages until the shards have their payloads."""

    headers: DeliveryQueue[m.ToSyncer] = field(default_factory=DeliveryQueue)
    # By transfer and shard: the largest magnitude in the rows that have arrived there.
    peaks: defaultdict[int, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))
    times: dict[int, LinkTimes] = field(default_factory=dict)  # by shard

    def take_peak(self, message: m.ToSyncer) -> float:
        """Returns the largest magnitude that any shard found in a message's payload, and forgets the transfer."""
        if not isinstance(message, m.WithPayload):
            return 0.0
        peaks = self.peaks.pop(message.transfer, {}).values()
        return math.nan if any(map(math.isnan, peaks)) else max(peaks, default=0.0)


class Shards:
    """Admits the shards, gives them all the same orders in the same sequence, and gathers their replies.

    Once all are connected, the loss of one ends the epoch.
    """

    def __init__(
        self,
        settings: ProtocolSettings,
        epoch: int,
        count: int,
        actions: ActionQueue,
        now: float,
        fail_run: Callable[[str], None],
    ) -> None:
        self._settings = settings
        self._epoch = epoch
        self.count = count
        self._actions = actions
        self.now = now
        self._fail_run = fail_run
        self.next_epoch: NextEpoch | None = None  # set once this epoch has to end
        self.connected: dict[int, ConnectedShard] = {}  # by connection
        self._uplinks: dict[Member, _Uplink] = {}
        # By kind of reply and fragment: a queue for each shard, of the replies that wait for those of the others.
        self._replies: dict[object, list[deque[sm.FromShard]]] = {}

    @property
    def is_complete(self) -> bool:
        return len(self.connected) == self.count

    @property
    def in_order(self) -> list[ConnectedShard]:
        return sorted(self.connected.values(), key=lambda shard: shard.hello.shard)

    @property
    def missing(self) -> list[str]:
        """The names of the shards that are not connected."""
        present = {shard.hello.shard for shard in self.connected.values()}
        return [shard_name(index) for index in range(self.count) if index not in present]

    # Joining and leaving

    def greet(self, connection: int, hello: sm.ShardHello) -> bool:
        """Admits a shard or turns it away, and returns whether it was admitted."""
        name = shard_name(hello.shard)
        earlier = next((shard for shard in self.connected.values() if shard.hello.shard == hello.shard), None)
        objection = self._objection(hello, earlier)
        if objection:
            self._actions.record("warning", message=f"{name} was refused: {objection}")
            self._actions.append(Send(connection, m.Exit(failed=True, reason=f"refused: {objection}")))
        elif earlier:
            self.lose(earlier, "it connected again")
        if objection or self.next_epoch:
            self._actions.append(Disconnect(connection))
            return False

        self.connected[connection] = ConnectedShard(hello, connection, heard=self.now)
        if self.is_complete:
            for member in self._uplinks:
                self._route(member)
        if hello.address:
            self._actions.record("shard_joined", shard=name, epoch=self._epoch)
        return True

    def lose(self, shard: ConnectedShard, reason: str) -> None:
        """Drops a shard, which ends the epoch if all were connected.

        Islands keep stepping, as they do while a whole syncer is replaced.
        """
        if self.is_complete:
            self.end_epoch(NextEpoch(lost_shard=(shard.name, shard.heard)))
        del self.connected[shard.connection]
        self._actions.append(Disconnect(shard.connection))
        self._actions.record("shard_lost", shard=shard.name, reason=reason)
        if self._settings.failure.syncer == "stop":
            self._fail_run(f"{shard.name} was lost ({reason}), and failure.syncer is stop")

    def end_epoch(self, cause: NextEpoch) -> None:
        self.next_epoch = self.next_epoch or cause

    def check_deadlines(self) -> None:
        """Drops the shards that have been silent or stuck for too long."""
        failure = self._settings.failure
        for shard in self._remote:
            reason = why_overdue(failure, shard, self.now)
            if not reason:
                continue
            is_alive_but_stuck = self.now < shard.heard + failure.heartbeat_seconds
            if is_alive_but_stuck:  # it has to exit, or it would connect again and be just as stuck
                self._actions.append(Send(shard.connection, m.Exit(failed=True, reason=reason)))
            self.lose(shard, reason)

    @property
    def deadline(self) -> float:
        return earliest_deadline(self._settings.failure, self._remote)

    @property
    def _remote(self) -> list[ConnectedShard]:
        """The shards in other processes. Only they have deadlines, since the coordinator's own cannot fail alone."""
        return [shard for shard in self.connected.values() if shard.hello.address]

    def _objection(self, hello: sm.ShardHello, earlier: ConnectedShard | None) -> str | None:
        """Returns why a shard cannot be admitted, if it cannot. `earlier` is the connected one with its number."""
        if earlier and earlier.hello.incarnation > hello.incarnation:
            return f"a newer process, at {earlier.hello.address}, is {earlier.name}"
        if hello.shard >= self.count:
            return f"the run has topology.syncer_shards={self.count}"
        conflict = m.version_conflict(hello.protocol, m.PROTOCOL_VERSION, "shard")
        return conflict or disagreement(self._settings.shared, hello.settings)

    # Orders and replies

    def order(self, message: sm.Order, only: ConnectedShard | None = None) -> None:
        """Sends an order to every shard, or to `only` one, and notes the reply that each then owes."""
        recipients = [only] if only else self.connected.values()
        reply_kind = _REPLIES.get(type(message))
        for shard in recipients:
            self._actions.append(Send(shard.connection, message))
            if reply_kind:
                if not shard.owed[reply_kind]:
                    shard.owed_since[reply_kind] = self.now
                shard.owed[reply_kind] += 1

    def gather(self, shard: ConnectedShard, reply: Reply) -> list[Reply]:
        """Takes one shard's reply. Returns every shard's reply to that order once it has them all, and else none."""
        shard.owed[type(reply)] -= 1
        shard.owed_since[type(reply)] = self.now
        key = type(reply), getattr(reply, "fragment", None)
        queues = self._replies.setdefault(key, [deque() for _ in range(self.count)])
        queues[shard.hello.shard].append(reply)
        return [queue.popleft() for queue in queues] if all(queues) else []  # type: ignore[misc]

    # Payloads to and from islands

    def join(self, member: Member) -> None:
        self._uplinks[member] = _Uplink()
        if self.is_complete:
            self._route(member)

    def leave(self, member: Member) -> None:
        del self._uplinks[member]
        self.order(sm.Forget(member.connection))

    def send(self, member: Member, header: m.Update | m.Copy) -> None:
        """Sends an island the header, and has the shards send it their rows of the payload."""
        header = replace(header, transfer=member.next_transfer())
        member.send(header)
        self.order(sm.Forward(member.connection, header))

    def received(self, member: Member, message: m.ToSyncer) -> list[tuple[m.ToSyncer, float]]:
        """Queues an island's message, and returns the messages that can now be delivered, each with its peak.

        A message is held back until the shards have its payload.
        """
        uplink = self._uplinks[member]
        uplink.headers.add(message)
        return self._release(uplink)

    def arrived(self, member: Member, shard: ConnectedShard, rows: sm.RowsArrived) -> list[tuple[m.ToSyncer, float]]:
        """Notes that a shard has its rows of an island's payload, and returns the same as `received` does."""
        uplink = self._uplinks[member]
        uplink.peaks[rows.transfer][shard.hello.shard] = rows.peak
        return self._release(uplink)

    def note_link(self, member: Member, shard: ConnectedShard, report: sm.LinkReport) -> None:
        self._uplinks[member].times[shard.hello.shard] = LinkTimes(
            round_trip=0, upload=report.upload, download=report.download
        )

    def link_of(self, member: Member, to_coordinator: LinkTimes) -> LinkTimes:
        """Returns an island's link times, taking the slowest of its links to the coordinator and to the shards."""
        return to_coordinator.slowed_by(self._uplinks[member].times.values())

    def _route(self, member: Member) -> None:
        member.send(m.Route(member.connection, tuple(shard.hello.address for shard in self.in_order)))

    def _release(self, uplink: _Uplink) -> list[tuple[m.ToSyncer, float]]:
        """Returns the messages that are whole and whose turn it is, each with its payload's largest magnitude."""

        def is_whole(message: m.Message) -> bool:
            if not (isinstance(message, m.WithPayload) and m.has_payload(message)):
                return True
            needed_shards = message.shards if isinstance(message, m.Copy) and message.shards else range(self.count)
            return uplink.peaks[message.transfer].keys() >= set(needed_shards)

        return [(message, uplink.take_peak(message)) for message in uplink.headers.release(is_whole)]
