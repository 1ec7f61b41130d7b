"""The coordinator's inputs and outputs. A connection is a number that the driver gives to each stream."""

from typing import Any

from msgspec import Struct

from diloco_cli.protocol.messages import Copy, RunState, ToIsland, ToSyncer
from diloco_cli.protocol.state import CoordinatorState


class Received(Struct, frozen=True):
    connection: int
    message: ToSyncer


class Closed(Struct, frozen=True):
    connection: int
    reason: str


class LinkTimes(Struct, frozen=True):
    """In seconds, and zero until they are measured."""

    round_trip: float = 0.0
    upload: float = 0.0  # for which one contribution occupies the link
    download: float = 0.0  # the same for one update

    @property
    def answer(self) -> float:
        """What the link adds between a request and its contribution."""
        return self.round_trip + self.upload


class LinkTimed(Struct, frozen=True):
    connection: int
    times: LinkTimes


class Merged(Struct, frozen=True):
    """The answer to `Merge`."""

    values: memoryview
    checksum: int
    update: memoryview
    gradient_norm: float
    agreement: float = 1.0  # of the contributions: 1 if they are parallel, about 1 / sqrt(n) if n are unrelated
    router_drift: float | None = None


class Checkpointed(Struct, frozen=True):
    """The answer to `FinishCheckpoint`."""

    error: str | None
    optimizer_states: dict[str, str]  # as in `RestoredState`, of the checkpoints that are now kept


class Stop(Struct, frozen=True):
    """A request to end the run."""

    state: RunState
    reason: str
    save: bool = True


FINISHED = Stop("finished", "the budget is used")

Event = Received | Closed | LinkTimed | Merged | Checkpointed | Stop


class Send(Struct, frozen=True):
    connection: int
    message: ToIsland


class Disconnect(Struct, frozen=True):
    """Close a connection, after what was sent on it."""

    connection: int


class Merge(Struct, frozen=True):
    """Merge encoded contributions, in this order, and take the outer step from `values`."""

    fragment: int
    values: memoryview
    contributions: tuple[memoryview, ...]
    weights: tuple[float, ...]


class BeginCheckpoint(Struct, frozen=True):
    """Save the model and the outer optimizer: as they are now if `pinned`, else each fragment when it suits."""

    name: str
    next_round: int
    pinned: tuple[Copy, ...] | None


class FinishCheckpoint(Struct, frozen=True):
    """Publish the checkpoint once it is saved. With no state, discard it."""

    name: str
    state: CoordinatorState | None
    islands: tuple[str, ...]  # that have saved their part


class Record(Struct, frozen=True):
    """A line for the run's events."""

    event: str
    fields: dict[str, Any]


class WriteTape(Struct, frozen=True):
    """A line for the run's tape."""

    event: str
    fields: dict[str, Any]


class End(Stop, frozen=True):
    """The run is over."""


class RollBack(Struct, frozen=True):
    """This epoch is over. Begin the next from the newest checkpoint within `good_tokens`, and lease from `frontier`."""

    reason: str
    good_tokens: int
    frontier: int


class CountReplacement(Struct, frozen=True):
    """Store that a straggler is replaced, for later syncers."""


Action = (
    Send
    | Disconnect
    | Merge
    | BeginCheckpoint
    | FinishCheckpoint
    | Record
    | WriteTape
    | CountReplacement
    | RollBack
    | End
)
_TAPED_TOO = ("island_joined", "island_lost", "island_left", "straggler", "recovery", "schedule")


class ActionQueue(list[Action]):
    """Collects actions from the parts of the coordinator."""

    def record(self, event: str, **fields: Any) -> None:
        self.append(Record(event, fields))
        if event in _TAPED_TOO:
            self.tape(event, **fields)

    def tape(self, event: str, **fields: Any) -> None:
        self.append(WriteTape(event, fields))
