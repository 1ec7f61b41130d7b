"""The coordinator's inputs and outputs. A connection is a number that the driver gives to each stream."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from diloco_cli.protocol.messages import Contribution, Copy, Revision, RunState, ToIsland
from diloco_cli.protocol.shard.messages import ToCoordinator, ToShard
from diloco_cli.protocol.state import CoordinatorState


class Received(Struct, frozen=True):
    connection: int
    message: ToCoordinator


class RowsReceived(Struct, frozen=True):
    """For a shard: a message with all of the shard's rows of its payload, from the island of that connection."""

    connection: int
    message: Contribution | Copy
    peak: float = 0.0  # at least the largest magnitude among those rows, or NaN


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

    def slowed_by(self, others: Iterable["LinkTimes"]) -> "LinkTimes":
        """A payload that is split over several connections arrives with its slowest piece."""
        links = [self, *others]
        return LinkTimes(self.round_trip, max(link.upload for link in links), max(link.download for link in links))


class LinkTimed(Struct, frozen=True):
    connection: int
    times: LinkTimes


class Checkpointed(Struct, frozen=True):
    """The answer to `FinishCheckpoint`."""

    error: str | None
    optimizer_states: dict[str, str]  # as in `RestoredState`, of the checkpoints that are now kept


class Stop(Struct, frozen=True):
    """A request to end the run."""

    state: RunState
    reason: str
    save: bool = True
    good_tokens: int | None = None  # after a divergence: the checkpoints beyond them are set aside


FINISHED = Stop("finished", "the budget is used")

Event = Received | Closed | LinkTimed | Checkpointed | Stop


class Send(Struct, frozen=True):
    connection: int
    message: ToIsland | ToShard


class Disconnect(Struct, frozen=True):
    """Close a connection, after what was sent on it."""

    connection: int


class FinishCheckpoint(Struct, frozen=True):
    """Publish the checkpoint, all of which is saved. With no state, discard it."""

    name: str
    state: CoordinatorState | None
    islands: tuple[str, ...]  # that have saved their part
    parts: tuple[tuple[int, ...], ...]  # the fragments in each part that the shards have saved
    revisions: tuple[Revision, ...]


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


class NextEpoch(Struct, frozen=True):
    """This epoch is over. Begin the next as a new syncer would, from what the islands and the shards hold."""

    lost_shard: tuple[str, float] | None = None  # its name, and when it was last heard from
    damage: str | None = None  # to the checkpoint, found while it was loaded


class CountReplacement(Struct, frozen=True):
    """Store that a straggler is replaced, for later syncers."""


class NoteEvaluation(Struct, frozen=True):
    """Store how far the run was at its latest evaluation, for later syncers."""

    tokens: int


EndOfEpoch = End | RollBack | NextEpoch
Action = Send | Disconnect | FinishCheckpoint | Record | WriteTape | CountReplacement | NoteEvaluation | EndOfEpoch
_TAPED_TOO = ("island_joined", "island_lost", "island_left", "straggler", "faulty_island", "recovery", "schedule")


class ActionQueue(list[Action]):
    """Collects actions from the parts of the coordinator."""

    def record(self, event: str, **fields: Any) -> None:
        self.append(Record(event, fields))
        if event in _TAPED_TOO:
            self.tape(event, **fields)

    def tape(self, event: str, **fields: Any) -> None:
        self.append(WriteTape(event, fields))
