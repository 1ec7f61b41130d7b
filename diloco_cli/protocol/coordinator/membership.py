"""Who is in the run, and who has been silent for too long."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from diloco_cli.protocol.actions import ActionQueue, LinkTimes, Send
from diloco_cli.protocol.messages import PROTOCOL_VERSION, Drain, Hello, ToIsland, version_conflict
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.protocol.state import CoordinatorState
from diloco_cli.spec.sections import Failure


@dataclass(eq=False)
class Member:
    """An island, for as long as one connection lasts."""

    hello: Hello
    connection: int
    actions: ActionQueue
    admitted: float  # when its `Hello` was accepted
    heard: float  # when it last sent anything
    progressed: float  # when it last sent anything other than a heartbeat
    step: int
    first_step: int = 0  # the step at which it entered a run that was under way
    training: bool = False  # False while it is brought up to date, or stands by
    standing_by: bool = False
    paused: bool = False
    link: LinkTimes = field(default_factory=LinkTimes)
    is_leaving: bool = False  # it takes no more steps, and only has its last ones merged
    final_fragments: set[int] = field(default_factory=set)  # those whose rounds have had all of those last steps
    # What is done about a straggler.
    excluded: bool = False  # rounds do not wait for it
    on_short_lease: bool = False
    microbatches: int | None = None  # None: all of them
    _transfers: int = 0

    @property
    def name(self) -> str:
        return self.hello.island

    @property
    def rank(self) -> tuple[int, str]:
        """The key by which islands are ordered. It sorts island-2 before island-10."""
        return len(self.name), self.name

    @property
    def batch_size(self) -> int:
        """The sequences in each of its steps, which are fewer while it is throttled."""
        hello = self.hello
        return hello.batch_size * (self.microbatches or hello.microbatches) // hello.microbatches

    def send(self, message: ToIsland) -> None:
        self.actions.append(Send(self.connection, message))

    def next_transfer(self) -> int:
        """Returns a new number for a payload that goes to this island."""
        self._transfers += 1
        return self._transfers


def disagreement(ours: dict[str, str], theirs: dict[str, str]) -> str | None:
    """Describes the first shared setting on which another process differs from the coordinator, if there is one."""
    for key in sorted(ours.keys() | theirs.keys()):
        if ours.get(key) != theirs.get(key):
            return f"it has {key}={theirs.get(key)}, but the run has {key}={ours.get(key)}"
    return None


class Monitored(Protocol):
    """An island or a shard: when it last sent anything, and when it last did any work."""

    @property
    def heard(self) -> float: ...

    @property
    def progressed(self) -> float: ...


def why_overdue(failure: Failure, peer: Monitored, now: float) -> str | None:
    """Returns the reason to give up on an island or shard, or None if it has met its deadlines."""
    if now >= peer.heard + failure.heartbeat_seconds:
        return f"silent for {failure.heartbeat_seconds:g} s"
    if now >= peer.progressed + failure.progress_seconds:
        return f"no progress for {failure.progress_seconds:g} s"
    return None


def earliest_deadline(failure: Failure, peers: Collection[Monitored]) -> float:
    """Returns the time at which the first of the peers becomes overdue, unless it is heard from before then."""
    return min(
        min((peer.heard for peer in peers), default=math.inf) + failure.heartbeat_seconds,
        min((peer.progressed for peer in peers), default=math.inf) + failure.progress_seconds,
    )


class Membership:
    """The islands that are connected, those among them that train, and those that have yet to connect."""

    def __init__(self, settings: ProtocolSettings, state: CoordinatorState, now: float) -> None:
        self._settings = settings
        self._began = now
        self._startup_deadline = now + settings.queue_seconds + settings.failure.startup_seconds
        self._newest: dict[str, tuple[int, int]] = {}  # by island: the last incarnation and attempt that was admitted
        self.awaited = set(settings.islands)  # those that have yet to connect for the first time
        self.members: dict[int, Member] = {}  # by connection
        self.training: list[Member] = []  # in merge order
        self.stepping: list[Member] = []  # the same, without those that are leaving
        self.demoted: set[str] = set()  # stragglers, which get an active slot only if no other island wants it
        self.steps = dict(state.steps)  # each island's last step, over all its incarnations

    @property
    def in_step(self) -> list[Member]:
        """The islands that rounds wait for. Stragglers are left out, unless the rest would be no quorum."""
        included = [member for member in self.training if not member.excluded]
        return included if len(included) >= self._settings.failure.quorum else self.training

    def named(self, name: str) -> Member | None:
        return next((member for member in self.members.values() if member.name == name), None)

    def is_stale(self, hello: Hello) -> bool:
        """Returns whether the island has already been admitted on this connection or on a later one."""
        return (hello.incarnation, hello.attempt) <= self._newest.get(hello.island, (-1, -1))

    def objection(self, hello: Hello) -> str | None:
        """Returns why this island cannot be part of the run, or None if it can."""
        conflict = version_conflict(hello.protocol, PROTOCOL_VERSION)
        if conflict:
            return conflict
        difference = disagreement(self._settings.shared, hello.settings)
        if difference:
            return difference
        if len(hello.anchors) != self._settings.method.fragments:
            return f"it holds {len(hello.anchors)} fragments, not {self._settings.method.fragments}"
        return None

    def admit(self, member: Member) -> None:
        self._newest[member.name] = member.hello.incarnation, member.hello.attempt
        self.awaited.discard(member.name)
        self.members[member.connection] = member

    def start(self, member: Member) -> None:
        """Adds a member to the islands that train."""
        member.training = True
        if member.hello.tokens:  # it has trained on since the checkpoint that this syncer began with
            self.steps[member.name] = member.step
        self._set_training(sorted([*self.training, member], key=lambda island: island.rank))

    def stop_stepping(self, member: Member) -> None:
        """Tells an island that is leaving to take no more steps. It stays in the rounds."""
        member.is_leaving = True
        member.excluded = False  # it answers at once from here on
        member.send(Drain())
        self._set_training(self.training)

    def leave(self, member: Member) -> None:
        del self.members[member.connection]
        self._set_training([island for island in self.training if island is not member])

    def _set_training(self, members: list[Member]) -> None:
        self.training = members
        self.stepping = [member for member in members if not member.is_leaving]

    def stepped(self, member: Member, step: int) -> None:
        member.step = step
        member.paused = False
        if member.training:
            self.steps[member.name] = step

    def tokens_per_step(self, member: Member) -> int:
        return member.batch_size * self._settings.seq_len

    def limit_start_up(self, now: float) -> None:
        """Leaves the awaited islands only the time for a start-up from now on, and none for a scheduler's queue."""
        self._startup_deadline = min(self._startup_deadline, now + self._settings.failure.startup_seconds)

    def never_started(self, now: float) -> list[tuple[str, str]]:
        """Stops waiting for the islands that have missed the start-up deadline. Returns each name with that reason."""
        late = sorted(self.awaited) if now >= self._startup_deadline else []
        self.awaited.difference_update(late)
        return [(name, f"it did not start within {self._startup_deadline - self._began:.0f} s") for name in late]

    def overdue(self, now: float) -> Iterator[tuple[Member, str]]:
        """Yields each member that has missed a deadline, with the reason. The caller may remove it meanwhile."""
        for member in list(self.members.values()):
            reason = why_overdue(self._settings.failure, member, now)
            if reason:
                yield member, reason

    @property
    def deadline(self) -> float:
        startup_deadline = self._startup_deadline if self.awaited else math.inf
        return min(startup_deadline, earliest_deadline(self._settings.failure, self.members.values()))
