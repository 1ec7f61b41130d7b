"""What the protocol keeps in a checkpoint, and what a new syncer starts from."""

import operator
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import astuple

from diloco_cli.protocol.messages import Contribution, Copy, Usage


class Holding(msgspec.Struct):
    """One island's leases."""

    first_step: int
    batch_size: int
    blocks: list[int] = msgspec.field(default_factory=list)  # not yet finished
    leased: int = 0  # blocks, finished ones included
    cursor: int = 0  # sequences used


class Snapshot(msgspec.Struct, frozen=True):
    """Under a synchronous method: the syncer's side of the step at which every island saved its `IslandSnapshot`."""

    step: int
    timetable: Usage
    holdings: dict[str, Holding]


class CoordinatorState(msgspec.Struct, frozen=True):
    """The syncer's part."""

    rounds: int = 0
    tokens: int = 0
    steps: dict[str, int] = msgspec.field(default_factory=dict)
    frontier: int = 0  # the first block never leased
    unfinished: tuple[int, ...] = ()
    snapshot: Snapshot | None = msgspec.field(default=None, name="cut")


class Work(msgspec.Struct, frozen=True):
    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0
    untrained_tokens: int = 0  # among the tokens

    def __add__(self, other: "Work") -> "Work":
        return Work(*map(operator.add, astuple(self), astuple(other)))

    def __sub__(self, other: "Work") -> "Work":
        return Work(*map(operator.sub, astuple(self), astuple(other)))


class IslandSnapshot(msgspec.Struct, frozen=True):
    """An island's part of a snapshot."""

    cursor: int
    since_update: tuple[Work, ...]  # by fragment
    in_flight: tuple[Contribution, ...]  # the protocol knows only their headers; a checkpoint adds the payloads


@dataclass(frozen=True)
class RestoredState:
    """Empty for the first syncer of a run."""

    checkpoint: str | None = None
    state: CoordinatorState = field(default_factory=CoordinatorState)
    fragments: dict[int, Copy] = field(default_factory=dict)
    # The newest checkpoint that holds each island's, oldest first.
    optimizer_states: dict[str, str] = field(default_factory=dict)
