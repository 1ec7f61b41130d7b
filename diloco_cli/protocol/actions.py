"""The coordinator's inputs and outputs. A connection is a number that the driver gives to each stream."""

from dataclasses import dataclass, field
from typing import Any

from diloco_cli.protocol.messages import Copy, RunState, ToIsland, ToSyncer
from diloco_cli.protocol.state import CoordinatorState


@dataclass(frozen=True)
class Received:
    connection: int
    message: ToSyncer


@dataclass(frozen=True)
class Closed:
    connection: int
    reason: str


@dataclass(frozen=True)
class LinkTimed:
    connection: int
    round_trip_seconds: float


@dataclass(frozen=True)
class Merged:
    """The answer to `Merge`."""

    values: memoryview
    checksum: int
    update: memoryview
    gradient_norm: float
    agreement: float = 1.0  # of the contributions: 1 if they are parallel, about 1 / sqrt(n) if n are unrelated


@dataclass(frozen=True)
class Checkpointed:
    """The answer to `FinishCheckpoint`."""

    error: str | None
    optimizer_states: dict[str, str]  # as in `Inheritance`, of the checkpoints that are now kept


@dataclass(frozen=True)
class Stop:
    state: RunState
    reason: str
    save: bool = True


Event = Received | Closed | LinkTimed | Merged | Checkpointed | Stop


@dataclass(frozen=True)
class Send:
    connection: int
    message: ToIsland


@dataclass(frozen=True)
class Disconnect:
    """Close a connection, after what was sent on it."""

    connection: int


@dataclass(frozen=True)
class Merge:
    """Merge encoded contributions, in this order, and take the outer step from `values`."""

    fragment: int
    values: memoryview
    contributions: tuple[memoryview, ...]
    weights: tuple[float, ...]


@dataclass(frozen=True)
class BeginCheckpoint:
    """Save the model and the outer optimizer: as they are now if `pinned`, else each fragment when it suits."""

    name: str
    next_round: int
    pinned: tuple[Copy, ...] | None


@dataclass(frozen=True)
class FinishCheckpoint:
    """Publish the checkpoint once it is saved. With no memory, discard it."""

    name: str
    state: CoordinatorState | None
    islands: tuple[str, ...]  # that have saved their part


@dataclass(frozen=True)
class Record:
    """A line for the run's events."""

    event: str
    fields: dict[str, Any]


@dataclass(frozen=True)
class WriteTape:
    """A line for the run's tape."""

    event: str
    fields: dict[str, Any]


@dataclass(frozen=True)
class End:
    state: RunState
    reason: str


Action = Send | Disconnect | Merge | BeginCheckpoint | FinishCheckpoint | Record | WriteTape | End
_TAPED_TOO = ("island_joined", "island_lost", "island_left", "straggler", "recovery")


@dataclass
class ActionQueue:
    """Collects actions from the parts of the coordinator."""

    _queued: list[Action] = field(default_factory=list)

    def add(self, action: Action) -> None:
        self._queued.append(action)

    def record(self, event: str, **fields: Any) -> None:
        self.add(Record(event, fields))
        if event in _TAPED_TOO:
            self.tape(event, **fields)

    def tape(self, event: str, **fields: Any) -> None:
        self.add(WriteTape(event, fields))

    def take(self) -> list[Action]:
        actions, self._queued = self._queued, []
        return actions
