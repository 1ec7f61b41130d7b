"""Who is in the run, and who has been silent for too long."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from diloco_cli.protocol.actions import ActionQueue, LinkTimes, Send
from diloco_cli.protocol.messages import PROTOCOL_VERSION, Hello, ToIsland, version_conflict
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.protocol.state import CoordinatorState
from diloco_cli.spec.sections import Failure


@dataclass(eq=False)
class Member:
    """An island, for as long as one connection lasts."""

    hello: Hello
    connection: int
    actions: ActionQueue
    admitted: float
    heard: float
    progressed: float
    step: int
    first_step: int = 0  # at which it entered a run that was under way
    training: bool = False  # False while it is brought up to date, or stands by
    standing_by: bool = False
    paused: bool = False
    link: LinkTimes = field(default_factory=LinkTimes)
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
        """Sorts island-2 before island-10."""
        return len(self.name), self.name

    @property
    def batch_size(self) -> int:
        """The sequences in each of its steps, which are fewer while it is throttled."""
        hello = self.hello
        return hello.batch_size * (self.microbatches or hello.microbatches) // hello.microbatches

    def send(self, message: ToIsland) -> None:
        self.actions.append(Send(self.connection, message))

    def next_transfer(self) -> int:
        self._transfers += 1
        return self._transfers


def disagreement(ours: dict[str, str], theirs: dict[str, str]) -> str | None:
    """Between the shared settings of the coordinator and of another process."""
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
    if now >= peer.heard + failure.heartbeat_seconds:
        return f"silent for {failure.heartbeat_seconds:g} s"
    if now >= peer.progressed + failure.progress_seconds:
        return f"no progress for {failure.progress_seconds:g} s"
    return None


def earliest_deadline(failure: Failure, peers: Collection[Monitored]) -> float:
    return min(
        min((peer.heard for peer in peers), default=math.inf) + failure.heartbeat_seconds,
        min((peer.progressed for peer in peers), default=math.inf) + failure.progress_seconds,
    )


class Membership:
    def __init__(self, settings: ProtocolSettings, state: CoordinatorState, now: float) -> None:
        self._settings = settings
        self._startup_deadline = now + settings.queue_seconds + settings.failure.startup_seconds
        self._newest: dict[str, tuple[int, int]] = {}
        self.awaited = set(settings.islands)
        self.members: dict[int, Member] = {}  # by connection
        self.training: list[Member] = []  # in merge order
        self.demoted: set[str] = set()  # stragglers, which get an active slot only if no other island wants it
        self.steps = dict(state.steps)  # the last of each island, over all its incarnations

    @property
    def in_step(self) -> list[Member]:
        """Those that rounds wait for. Where the others are no quorum, nobody is excluded."""
        others = [member for member in self.training if not member.excluded]
        return others if len(others) >= self._settings.failure.quorum else self.training

    def named(self, name: str) -> Member | None:
        return next((member for member in self.members.values() if member.name == name), None)

    def is_stale(self, hello: Hello) -> bool:
        return (hello.incarnation, hello.attempt) <= self._newest.get(hello.island, (-1, -1))

    def objection(self, hello: Hello) -> str | None:
        """Why this island cannot be part of the run."""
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
        hello = member.hello
        self._newest[member.name] = hello.incarnation, hello.attempt
        self.awaited.discard(member.name)
        self.members[member.connection] = member

    def start(self, member: Member) -> None:
        member.training = True
        if member.hello.tokens:  # it has trained on since the checkpoint that this syncer began with
            self.steps[member.name] = member.step
        self.training = sorted([*self.training, member], key=lambda each: each.rank)

    def leave(self, member: Member) -> None:
        del self.members[member.connection]
        self.training = [each for each in self.training if each is not member]

    def stepped(self, member: Member, step: int) -> None:
        member.step = step
        member.paused = False
        if member.training:
            self.steps[member.name] = step

    def tokens_per_step(self, member: Member) -> int:
        return member.batch_size * self._settings.seq_len

    def never_started(self, now: float) -> list[str]:
        """Stops waiting for the islands that missed the start-up deadline, and names them."""
        late = sorted(self.awaited) if now >= self._startup_deadline else []
        self.awaited.difference_update(late)
        return late

    def overdue(self, now: float) -> Iterator[tuple[Member, str]]:
        for member in list(self.members.values()):
            reason = why_overdue(self._settings.failure, member, now)
            if reason:
                yield member, reason

    @property
    def deadline(self) -> float:
        of_members = earliest_deadline(self._settings.failure, self.members.values())
        return min(self._startup_deadline if self.awaited else math.inf, of_members)
