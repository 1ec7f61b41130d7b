"""The coordinator's dealings with its shards, which make them look like one."""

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
    hello: sm.ShardHello
    connection: int
    heard: float
    # By the kind of reply, since merges go on while a save hangs.
    owed: Counter[type] = field(default_factory=Counter)
    owed_since: dict[type, float] = field(default_factory=dict)

    @property
    def progressed(self) -> float:
        return min((self.owed_since[kind] for kind, count in self.owed.items() if count), default=math.inf)

    @property
    def name(self) -> str:
        return shard_name(self.hello.shard)


@dataclass
class _Uplink:
    """What is on its way from one island."""

    headers: DeliveryQueue[m.ToSyncer] = field(default_factory=DeliveryQueue)
    peaks: defaultdict[int, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))  # transfer, shard
    times: dict[int, LinkTimes] = field(default_factory=dict)  # by shard


class Shards:
    """Every shard gets the same orders in the same sequence. The epoch ends when one of a complete set is lost."""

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
        self.next_epoch: NextEpoch | None = None  # set once this one has to end
        self.connected: dict[int, ConnectedShard] = {}  # by connection
        self._uplinks: dict[Member, _Uplink] = {}
        self._replies: dict[object, list[deque[sm.FromShard]]] = {}

    @property
    def is_complete(self) -> bool:
        return len(self.connected) == self.count

    @property
    def in_order(self) -> list[ConnectedShard]:
        return sorted(self.connected.values(), key=lambda each: each.hello.shard)

    @property
    def missing(self) -> list[str]:
        present = {each.hello.shard for each in self.connected.values()}
        return [shard_name(index) for index in range(self.count) if index not in present]

    # Joining and leaving

    def greet(self, connection: int, hello: sm.ShardHello) -> bool:
        """Returns whether it is admitted."""
        name = shard_name(hello.shard)
        earlier = next((each for each in self.connected.values() if each.hello.shard == hello.shard), None)
        objection = self._objection(hello, earlier)
        if objection:
            self._actions.record("warning", message=f"{name} was refused: {objection}")
            self._actions.append(Send(connection, m.Exit(failed=True, reason=f"refused: {objection}")))
        elif earlier:
            self.lose(earlier, "it connected again")
        if objection or self.next_epoch:
            self._actions.append(Disconnect(connection))
            return False
        self.connected[connection] = ConnectedShard(hello, connection, self.now)
        for member in self._uplinks if self.is_complete else ():
            self._route(member)
        if hello.address:
            self._actions.record("shard_joined", shard=name, epoch=self._epoch)
        return True

    def lose(self, shard: ConnectedShard, reason: str) -> None:
        """Islands keep stepping, as they do while a whole syncer is replaced."""
        if self.is_complete:
            self.end_epoch(NextEpoch((shard.name, shard.heard)))
        del self.connected[shard.connection]
        self._actions.append(Disconnect(shard.connection))
        self._actions.record("shard_lost", shard=shard.name, reason=reason)
        if self._settings.failure.syncer == "stop":
            self._fail_run(f"{shard.name} was lost ({reason}), and failure.syncer is stop")

    def end_epoch(self, cause: NextEpoch) -> None:
        self.next_epoch = self.next_epoch or cause

    def check_deadlines(self) -> None:
        failure = self._settings.failure
        for shard in self._remote:
            reason = why_overdue(failure, shard, self.now)
            if reason:
                if self.now < shard.heard + failure.heartbeat_seconds:  # it would connect again, and be just as stuck
                    self._actions.append(Send(shard.connection, m.Exit(failed=True, reason=reason)))
                self.lose(shard, reason)

    @property
    def deadline(self) -> float:
        return earliest_deadline(self._settings.failure, self._remote)

    @property
    def _remote(self) -> list[ConnectedShard]:
        """The coordinator's own shard has no deadlines, since it cannot fail alone."""
        return [shard for shard in self.connected.values() if shard.hello.address]

    def _objection(self, hello: sm.ShardHello, earlier: ConnectedShard | None) -> str | None:
        if earlier and earlier.hello.incarnation > hello.incarnation:
            return f"a newer process, at {earlier.hello.address}, is {earlier.name}"
        if hello.shard >= self.count:
            return f"the run has topology.syncer_shards={self.count}"
        conflict = m.version_conflict(hello.protocol, m.PROTOCOL_VERSION, "shard")
        return conflict or disagreement(self._settings.shared, hello.settings)

    # Orders and replies

    def order(self, message: sm.Order, only: ConnectedShard | None = None) -> None:
        for shard in [only] if only else self.connected.values():
            self._actions.append(Send(shard.connection, message))
            reply = _REPLIES.get(type(message))
            if reply:
                shard.owed_since[reply] = shard.owed_since[reply] if shard.owed[reply] else self.now
                shard.owed[reply] += 1

    def gather(self, shard: ConnectedShard, reply: Reply) -> list[Reply]:
        """Every shard's reply to one order, by shard, once this is the last of them. Otherwise none."""
        shard.owed[type(reply)] -= 1
        shard.owed_since[type(reply)] = self.now
        key = type(reply), getattr(reply, "fragment", None)
        queues = self._replies.setdefault(key, [deque() for _ in range(self.count)])
        queues[shard.hello.shard].append(reply)
        return [each.popleft() for each in queues] if all(queues) else []  # type: ignore[misc]

    # Payloads to and from islands

    def join(self, member: Member) -> None:
        self._uplinks[member] = _Uplink()
        if self.is_complete:
            self._route(member)

    def leave(self, member: Member) -> None:
        del self._uplinks[member]
        self.order(sm.Forget(member.connection))

    def send(self, member: Member, header: m.Update | m.Copy) -> None:
        """The island gets the header from here, and the payload from the shards."""
        header = replace(header, transfer=member.next_transfer())
        member.send(header)
        self.order(sm.Forward(member.connection, header))

    def received(self, member: Member, message: m.ToSyncer) -> list[tuple[m.ToSyncer, float]]:
        """An island's message counts once the shards have its payload. Returns those that now do, with their peaks."""
        uplink = self._uplinks[member]
        uplink.headers.add(message)
        return self._release(uplink)

    def arrived(self, member: Member, shard: ConnectedShard, rows: sm.RowsArrived) -> list[tuple[m.ToSyncer, float]]:
        (uplink := self._uplinks[member]).peaks[rows.transfer][shard.hello.shard] = rows.peak
        return self._release(uplink)

    def note_link(self, member: Member, shard: ConnectedShard, report: sm.LinkReport) -> None:
        self._uplinks[member].times[shard.hello.shard] = LinkTimes(0, report.upload, report.download)

    def link_of(self, member: Member, to_coordinator: LinkTimes) -> LinkTimes:
        return to_coordinator.slowed_by(self._uplinks[member].times.values())

    def _route(self, member: Member) -> None:
        member.send(m.Route(member.connection, tuple(each.hello.address for each in self.in_order)))

    def _release(self, uplink: _Uplink) -> list[tuple[m.ToSyncer, float]]:
        def is_whole(message: m.Message) -> bool:
            if not (isinstance(message, m.WithPayload) and m.has_payload(message)):
                return True
            needed = message.shards if isinstance(message, m.Copy) and message.shards else range(self.count)
            return uplink.peaks[message.transfer].keys() >= set(needed)

        def peak_of(message: m.ToSyncer) -> float:
            peaks = uplink.peaks.pop(message.transfer, {}).values() if isinstance(message, m.WithPayload) else ()
            return math.nan if any(map(math.isnan, peaks)) else max(peaks, default=0.0)

        return [(message, peak_of(message)) for message in uplink.headers.release(is_whole)]
