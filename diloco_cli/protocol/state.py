"""What the protocol keeps in a checkpoint, and what a new syncer starts from."""

import operator
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import astuple, replace

from diloco_cli.protocol.messages import Contribution, Revision, Usage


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


class LossRecord(msgspec.Struct, frozen=True):
    """What the training loss has been. Each level is the median over a window of steps."""

    good_tokens: int = 0  # up to which the model is known to have been well
    recent_levels: tuple[float, ...] = ()
    lowest: float | None = None  # median that the recent levels have ever had


class CoordinatorState(msgspec.Struct, frozen=True):
    """The syncer's part."""

    rounds: int = 0
    tokens: int = 0
    steps: dict[str, int] = msgspec.field(default_factory=dict)
    frontier: int = 0  # the first block never leased
    unfinished: tuple[int, ...] = ()
    snapshot: Snapshot | None = msgspec.field(default=None, name="cut")
    begun_blocks: float = 0  # how much of the unfinished ones has been trained on
    skipped_blocks: float = 0  # below the frontier, by rollbacks
    losses: LossRecord | None = None  # None: they were not watched
    eval_loss: float | None = None  # of an evaluation just before this checkpoint
    is_milestone: bool = False

    @property
    def good_tokens(self) -> int:
        return self.losses.good_tokens if self.losses else self.tokens

    def as_good(self) -> "CoordinatorState":
        return replace(self, losses=self.losses and replace(self.losses, good_tokens=self.tokens))

    def skipping_to(self, frontier: int) -> "CoordinatorState":
        """A snapshot cannot be continued without its data."""
        skipped = self.skipped_blocks + len(self.unfinished) - self.begun_blocks + frontier - self.frontier
        return replace(self, frontier=frontier, unfinished=(), begun_blocks=0, skipped_blocks=skipped, snapshot=None)


class PastRollback(msgspec.Struct, frozen=True):
    epoch: int  # the last one of the diverged model
    checkpoint: str | None  # None: the run began again
    frontier: int


class Interventions(msgspec.Struct, frozen=True):
    """What syncers have done that no checkpoint may undo."""

    replacements: int = 0  # of stragglers
    rollbacks: int = 0
    last_rollback: PastRollback | None = None

    def with_replacement(self) -> "Interventions":
        return replace(self, replacements=self.replacements + 1)

    def with_rollback(self, rollback: PastRollback) -> "Interventions":
        return replace(self, rollbacks=self.rollbacks + 1, last_rollback=rollback)

    def applied_to(self, checkpoint: str | None, state: CoordinatorState) -> CoordinatorState:
        """Until there is a newer checkpoint, only this record knows what a rollback has skipped."""
        if self.last_rollback and self.last_rollback.checkpoint == checkpoint:
            return state.as_good().skipping_to(self.last_rollback.frontier)
        return state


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
    revisions: tuple[Revision, ...] = ()  # of the checkpoint's fragments
    # The newest checkpoint that holds each island's, oldest first.
    optimizer_states: dict[str, str] = field(default_factory=dict)
    interventions: Interventions = field(default_factory=Interventions)
    evaluated_tokens: int = 0  # how far the run was at its latest evaluation
