"""What the protocol keeps in a checkpoint, and what a new syncer starts from."""

import operator
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import astuple, replace

from diloco_cli.algorithm.integers import ceil_div
from diloco_cli.protocol.messages import Contribution, Revision
from diloco_cli.protocol.positions import Positions, Spans, listed, size_of, without


class SavedHolding(msgspec.Struct, frozen=True):
    """One island's data at a snapshot. `coordinator.data.ledger` explains the fields."""

    batch_size: int
    leased: Spans
    unmerged: tuple[tuple[int, Spans], ...] = ()  # by step
    backlog: int = 0
    merged_steps: Spans = ()


class BlockHolding(msgspec.Struct, frozen=True):
    """One island's data, as checkpoint formats 1 and 2 have it."""

    first_step: int
    batch_size: int
    blocks: list[int]  # those that are not yet finished
    leased: int  # the number of blocks, finished ones included


class Snapshot(msgspec.Struct, frozen=True):
    """The syncer's side of the step at which every island saved its `IslandSnapshot`, under a synchronous method."""

    step: int
    holdings: dict[str, SavedHolding] = msgspec.field(default_factory=dict, name="held")
    block_holdings: dict[str, BlockHolding] = msgspec.field(default_factory=dict, name="holdings")


class LossRecord(msgspec.Struct, frozen=True):
    """The history of the loss, from which divergence is told. A level is the median loss over a window of steps."""

    good_tokens: int = 0  # the model is known to have been sound up to this many tokens
    recent_levels: tuple[float, ...] = ()
    lowest: float | None = None  # the lowest median that the recent levels have ever had
    best_held_out: float | None = None
    level_at_best: float | None = None  # the training loss when the held-out loss was at its best


class CoordinatorState(msgspec.Struct, frozen=True):
    """The coordinator's part of a checkpoint."""

    rounds: int = 0
    tokens: int = 0
    steps: dict[str, int] = msgspec.field(default_factory=dict)
    frontier: int = 0  # the first block never leased
    unfinished: tuple[int, ...] = ()  # the blocks below the frontier that are not wholly done
    snapshot: Snapshot | None = msgspec.field(default=None, name="cut")
    begun_blocks: float = 0  # how much of the unfinished blocks is done, in blocks
    # The positions in the unfinished blocks that are done. Formats 1 and 2 lack them, so those are trained on again.
    begun: Spans = ()
    padding: int = 0  # sequences beyond the budget, which have completed a last batch
    skipped_blocks: float = 0  # the data below the frontier that rollbacks have skipped
    losses: LossRecord | None = None  # None: they were not watched
    eval_loss: float | None = None  # of an evaluation just before this checkpoint
    is_milestone: bool = False

    @property
    def good_tokens(self) -> int:
        """The tokens up to which the model is known to have been sound."""
        return self.losses.good_tokens if self.losses else self.tokens

    def as_good(self) -> "CoordinatorState":
        """Returns this state, marked as sound up to all of its tokens."""
        losses = replace(self.losses, good_tokens=self.tokens) if self.losses else None
        return replace(self, losses=losses)

    def skipping_to(self, frontier: int) -> "CoordinatorState":
        """Returns this state with all data below block `frontier` either done or skipped.

        Any snapshot is dropped, since it cannot be continued without its data.
        """
        skipped = self.skipped_blocks + len(self.unfinished) - self.begun_blocks + frontier - self.frontier
        return replace(
            self, frontier=frontier, unfinished=(), begun_blocks=0, begun=(), skipped_blocks=skipped, snapshot=None
        )

    def in_new_order(self, sequences: int, seq_len: int, block_size: int) -> "CoordinatorState":
        """Returns this state for an order of data that begins at its new frontier, with `sequences` of the budget used.

        Any snapshot is dropped, since it cannot be continued without its data.
        """
        frontier = ceil_div(sequences, block_size)
        skipped_blocks = frontier - sequences / block_size
        return CoordinatorState(self.rounds, sequences * seq_len, self.steps, frontier, skipped_blocks=skipped_blocks)

    def done(self, block_size: int) -> Positions:
        """Returns the positions that are in the model, or that a rollback has skipped."""
        done = Positions([(0, self.frontier * block_size)])
        done.extract((block * block_size, (block + 1) * block_size) for block in self.unfinished)
        done.add(self.begun)
        return done

    def with_data(
        self, done: Positions, frontier: int, block_size: int, skipped: int, padding: int
    ) -> "CoordinatorState":
        """Returns this state with the `done` positions stored in terms of blocks, which is the inverse of `done()`.

        `frontier` counts blocks, while `skipped` and `padding` count sequences.
        """
        gaps = without([(0, frontier * block_size)], done.spans)
        unfinished_blocks = Positions((start // block_size, ceil_div(stop, block_size)) for start, stop in gaps).spans
        in_unfinished_blocks = [(start * block_size, stop * block_size) for start, stop in unfinished_blocks]
        begun = without(in_unfinished_blocks, gaps)
        return replace(
            self,
            frontier=frontier,
            unfinished=tuple(listed(unfinished_blocks)),
            begun=begun,
            begun_blocks=size_of(begun) / block_size,
            skipped_blocks=skipped / block_size,
            padding=padding,
        )


class PastRollback(msgspec.Struct, frozen=True):
    """A rollback that has happened: the checkpoint that it went back to, and the block that it skipped to."""

    epoch: int  # the last epoch of the diverged model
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
        """Returns a checkpoint's state, with the data skipped if the last rollback went back to that checkpoint.

        Until there is a newer checkpoint, only this record knows what the rollback has skipped.
        """
        if self.last_rollback and self.last_rollback.checkpoint == checkpoint:
            return state.as_good().skipping_to(self.last_rollback.frontier)
        return state


class Work(msgspec.Struct, frozen=True):
    """An amount of training by one island. Amounts are added and subtracted field by field."""

    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0
    untrained_tokens: int = 0  # among the tokens
    sequences: int = 0
    rates: float = 0.0  # the sum of the learning rates

    @classmethod
    def of(cls, contribution: Contribution) -> "Work":
        """Returns the work that a contribution holds, from its fields of the same names."""
        return cls(*(getattr(contribution, name) for name in cls.__struct_fields__))

    def __add__(self, other: "Work") -> "Work":
        return Work(*map(operator.add, astuple(self), astuple(other)))

    def __sub__(self, other: "Work") -> "Work":
        return Work(*map(operator.sub, astuple(self), astuple(other)))


class IslandSnapshot(msgspec.Struct, frozen=True):
    """An island's part of a snapshot."""

    since_update: tuple[Work, ...]  # by fragment
    in_flight: tuple[Contribution, ...]  # the protocol knows only their headers; a checkpoint adds the payloads
    unmerged: tuple[tuple[int, Spans], ...] = ()  # by step


@dataclass(frozen=True)
class RestoredState:
    """What a new epoch starts from. It is empty for the first syncer of a run."""

    checkpoint: str | None = None
    state: CoordinatorState = field(default_factory=CoordinatorState)
    revisions: tuple[Revision, ...] = ()  # of the checkpoint's fragments
    # By island: the newest checkpoint that holds its optimizer state. The oldest of those comes first.
    optimizer_states: dict[str, str] = field(default_factory=dict)
    interventions: Interventions = field(default_factory=Interventions)
    evaluated_tokens: int = 0  # how far the run was at its latest evaluation
