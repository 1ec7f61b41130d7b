"""The coordinator's inputs and outputs. A connection is a number that the driver gives to each stream."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from diloco_cli.protocol.messages import Contribution, Copy, Revision, RunState, ToIsland
from diloco_cli.protocol.shard.messages import ToCoordinator, ToShard
from diloco_cli.protocol.state import CoordinatorState


class Received(Struct, frozen=True):
    """A message has arrived from an island or a shard."""

    connection: int
    message: ToCoordinator


class RowsReceived(Struct, frozen=True):
    """Tells a shard that a message has arrived from an island, with all of the shard's rows of its payload."""

    connection: int
    message: Contribution | Copy
    peak: float = 0.0  # an upper bound on the magnitudes in those rows, or NaN


class Closed(Struct, frozen=True):
    connection: int
    reason: str


class LinkTimes(Struct, frozen=True):
    """How long an island's link takes, in seconds. Each time is zero until it has been measured."""

    round_trip: float = 0.0
    upload: float = 0.0  # how long one contribution occupies the link
    download: float = 0.0  # how long one update occupies the link

    @property
    def answer(self) -> float:
        """The seconds that the link adds between a request and the contribution that answers it."""
        return self.round_trip + self.upload

    def slowed_by(self, others: Iterable["LinkTimes"]) -> "LinkTimes":
        """Returns these times with the slowest upload and download among this link and the `others`.

        A payload that is split over several connections arrives with its slowest piece.
        """
        links = [self, *others]
        return LinkTimes(self.round_trip, max(link.upload for link in links), max(link.download for link in links))


class LinkTimed(Struct, frozen=True):
    """The times of a connection's link have been measured again."""

    connection: int
    times: LinkTimes


class Checkpointed(Struct, frozen=True):
    """The answer to `FinishCheckpoint`."""

    error: str | None
    optimizer_states: dict[str, str]  # by island: the newest kept checkpoint that has its optimizer state


class Stop(Struct, frozen=True):
    """A request to end the run."""

    state: RunState
    reason: str
    save: bool = True
    good_tokens: int | None = None  # after a divergence, checkpoints beyond this many tokens are set aside


FINISHED = Stop("finished", "the budget is used")


class Leave(Struct, frozen=True):
    """A request to take an island out of the run. Every epoch is given all the requests of its launch."""

    id: str
    island: str
    is_granted: bool = False


Event = Received | Closed | LinkTimed | Checkpointed | Stop | Leave


class Send(Struct, frozen=True):
    connection: int
    message: ToIsland | ToShard


class Disconnect(Struct, frozen=True):
    """Close a connection, once everything that was sent on it has gone out."""

    connection: int


class FinishCheckpoint(Struct, frozen=True):
    """Publish a checkpoint whose parts are all saved, or discard it if `state` is None."""

    name: str
    state: CoordinatorState | None
    islands: tuple[str, ...]  # those that have saved their part
    parts: tuple[tuple[int, ...], ...]  # the fragments in each part that the shards have saved
    revisions: tuple[Revision, ...]


class Record(Struct, frozen=True):
    """Write a line to the run's events."""

    event: str
    fields: dict[str, Any]


class WriteTape(Struct, frozen=True):
    """Write a line to the run's tape, from which the run can be replayed."""

    event: str
    fields: dict[str, Any]


class End(Stop, frozen=True):
    """The run is over."""


class RollBack(Struct, frozen=True):
    """This epoch is over, because training has diverged.

    Begin the next epoch from the newest checkpoint within `good_tokens`, and lease data from block `frontier` on.
    """

    reason: str
    good_tokens: int
    frontier: int


class NextEpoch(Struct, frozen=True):
    """This epoch is over. Begin the next as a new syncer would, from what the islands and the shards hold."""

    lost_shard: tuple[str, float] | None = None  # its name, and when it was last heard from
    damage: str | None = None  # what was found wrong with the checkpoint while it was loaded


class CountReplacement(Struct, frozen=True):
    """Store the fact that a straggler was replaced, so that later syncers count it too."""


class NoteEvaluation(Struct, frozen=True):
    """Store how far the run was at its latest evaluation, so that later syncers do not repeat it."""

    tokens: int


class AnswerLeave(Struct, frozen=True):
    """Store the answer to a `Leave`. Without a refusal, the island has left."""

    id: str
    refusal: str | None


EndOfEpoch = End | RollBack | NextEpoch
Stored = FinishCheckpoint | Record | WriteTape | CountReplacement | NoteEvaluation | AnswerLeave
Action = Send | Disconnect | Stored | EndOfEpoch
_TAPED_TOO = ("island_joined", "island_lost", "island_left", "straggler", "faulty_island", "recovery", "schedule")


class ActionQueue(list[Action]):
    """Collects actions from the parts of the coordinator."""

    def record(self, event: str, **fields: Any) -> None:
        """Queues a line for the run's events. Some kinds of event go on the tape as well."""
        self.append(Record(event, fields))
        if event in _TAPED_TOO:
            self.tape(event, **fields)

    def tape(self, event: str, **fields: Any) -> None:
        """Queues a line for the run's tape."""
        self.append(WriteTape(event, fields))
