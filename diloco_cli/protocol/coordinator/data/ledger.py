"""What has become of each sequence of the budget.

A sequence is free, leased to one island, unmerged, or done. It is unmerged from its step until rounds have taken that
step into the global model. If the island is lost before then, the sequence is free again. The run is over when all are
done, so it can neither skip data nor end short of its budget.

Fragments are merged one after another, so the global model has a recent step only in part. An island's *backlog* counts
each sequence once for every fragment that lacks it. The newest backlog / P sequences are the unmerged ones.
"""

import copy
from dataclasses import dataclass, field

from diloco_cli.algorithm.integers import ceil_div
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.coordinator.membership import Member
from diloco_cli.protocol.positions import Positions, RecentSteps, Spans, size_of, without
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.protocol.state import CoordinatorState, SavedHolding

_BEYOND_ANY_POSITION = 2**63 - 1


@dataclass
class Holding:
    """The data that one island holds."""

    leased: Positions = field(default_factory=Positions)
    unmerged: RecentSteps = field(default_factory=RecentSteps)
    backlog: int = 0
    merged_steps: Positions = field(default_factory=Positions)  # the numbers of the steps that some fragment has


class DataLedger:
    """Moves each position between the free set, the islands' holdings and the done set."""

    def __init__(self, settings: ProtocolSettings, state: CoordinatorState) -> None:
        self._settings = settings
        self._fragments = settings.method.fragments
        self._holdings: dict[Member, Holding] = {}
        self._done = state.done(settings.block_size)  # includes the positions that a rollback has skipped
        self._skipped = round(state.skipped_blocks * settings.block_size)
        self._padding = state.padding
        self._frontier = state.frontier * settings.block_size
        self._news = Positions()  # what was done since the last `take_news`

        budget_sequences = ceil_div(settings.budget, settings.seq_len)
        trained_sequences = len(self._done) - self._skipped
        not_done = Positions(without([(0, _BEYOND_ANY_POSITION)], self._done.spans))
        self._free = Positions(not_done.lowest(budget_sequences - trained_sequences))
        self.end = max(self._free.end, self._done.end)  # positions from here on only pad a last batch
        self.is_recounted = False  # `tokens` has changed other than by a step

    @property
    def tokens(self) -> int:
        """The tokens that are in the global model, or on their way there."""
        unmerged = sum(holding.unmerged.size for holding in self._holdings.values())
        return (len(self._done) - self._skipped + self._padding + unmerged) * self._settings.seq_len

    @property
    def free(self) -> int:
        """The number of sequences that can be leased."""
        return len(self._free)

    @property
    def remaining(self) -> int:
        """The number of sequences that have yet to be stepped on."""
        return len(self._free) + sum(len(holding.leased) for holding in self._holdings.values())

    @property
    def frontier(self) -> int:
        """The first block that was never leased."""
        return ceil_div(max(self._frontier, self._done.end), self._settings.block_size)

    @property
    def done(self) -> Spans:
        """The positions that are done, as far as they fit into a message."""
        return self._done.spans[: m.MAX_REPORTED_SPANS]

    def leased_to(self, member: Member) -> Positions:
        return self._holdings[member].leased

    def join(self, member: Member) -> None:
        """Gives an island what it held on an earlier connection, as far as that is still free."""
        hello = member.hello
        holding = Holding(Positions(self._claim(hello.leased)))
        for step, spans in hello.unmerged:
            holding.unmerged.add(step, self._claim(spans))
        holding.backlog = holding.unmerged.size * self._fragments
        self._holdings[member] = holding
        if hello.tokens:
            self.is_recounted = True

    def learn(self, done: Spans) -> None:
        """Takes an island's word for what earlier syncers have merged since the checkpoint."""
        done = self._without_padding(done)
        self._done.add(done)
        self._free.extract(done)
        for holding in self._holdings.values():
            holding.leased.extract(done)

    def lease(self, member: Member, count: int) -> Spans:
        """Leases the lowest `count` free positions to an island, and returns them."""
        spans = self._claim(self._free.lowest(count))
        self._holdings[member].leased.add(spans)
        return spans

    def take_back(self, member: Member, spans: Spans) -> None:
        """Frees those of the positions that are still leased to the island."""
        self._free.add(self._holdings[member].leased.extract(spans))

    def release(self, member: Member) -> None:
        """Frees all that an island holds, since its parameters will not be merged."""
        holding = self._holdings[member]
        self._holdings[member] = Holding()
        self._free.add(holding.leased.spans)
        self._free_again(holding.unmerged.spans)

    def leave(self, member: Member) -> None:
        self.release(member)
        del self._holdings[member]

    def stepped(self, member: Member, report: m.Stepped) -> None:
        """Moves a step's sequences from leased to unmerged.

        Those that were not leased to the island belong to another by now, so they are repeats and do not count.
        """
        holding = self._holdings[member]
        padding = without(report.spans, [(0, self.end)])
        counted = holding.leased.extract(report.spans) + padding
        holding.unmerged.add(report.step, counted)
        # Only the island knows what updates have overwritten, in the rounds that it missed.
        holding.backlog = min(holding.backlog + size_of(counted) * self._fragments, report.backlog)
        self._settle(holding)

    def merged(self, member: Member, contribution: m.Contribution) -> None:
        """Takes a merged contribution off an island's backlog, unless the island has left in the meantime."""
        holding = self._holdings.get(member)
        if holding is None:
            return
        # The sequences span more than the contribution's `steps` if they include an overlap that was overwritten.
        steps = ceil_div(contribution.sequences * self._settings.seq_len * contribution.steps, contribution.tokens)
        next_step = contribution.step + 1
        holding.merged_steps.add([(max(0, next_step - steps), next_step)])

        # The contribution may also hold repeats, which were never part of the backlog. So the backlog must not fall
        # below that of the later steps, which no fragment has.
        last_merged_step = holding.merged_steps.end - 1
        in_no_fragment = holding.unmerged.size_after(last_merged_step) * self._fragments
        reduced_backlog = max(holding.backlog - contribution.sequences, in_no_fragment)
        holding.backlog = min(holding.backlog, reduced_backlog)
        self._settle(holding)

    def settle_all(self) -> None:
        """Closes every backlog, once no island has anything left to contribute."""
        for member in self._holdings:
            self.settle(member)

    def settle(self, member: Member) -> None:
        """Closes the backlog of an island that has nothing left to contribute."""
        holding = self._holdings[member]
        holding.backlog = 0
        self._settle(holding)

    def take_news(self) -> Spans:
        """Returns the positions that were done since the last call, as far as they fit into a message."""
        return self._news.take(len(self._news))[: m.MAX_REPORTED_SPANS]

    def saved_in(self, state: CoordinatorState) -> CoordinatorState:
        """Returns `state` with the ledger's account of the data filled in."""
        return state.with_data(self._done, self.frontier, self._settings.block_size, self._skipped, self._padding)

    def holding_at(self, member: Member, step: int) -> SavedHolding:
        """Returns what an island will hold once it has reached the step of a snapshot."""
        holding = copy.deepcopy(self._holdings[member])
        batch_size = member.hello.batch_size
        for number in range(member.step + 1, step + 1):
            batch = holding.leased.take(batch_size)
            holding.unmerged.add(number, batch)
            holding.backlog += size_of(batch) * self._fragments
        unmerged = tuple(holding.unmerged)
        return SavedHolding(batch_size, holding.leased.spans, unmerged, holding.backlog, holding.merged_steps.spans)

    def restore(self, member: Member, saved: SavedHolding) -> None:
        """Gives an island the holding that a snapshot saved for it."""
        self.release(member)  # it may have brought the same data along, from a syncer that restored it before
        unmerged = RecentSteps((step, self._claim(spans)) for step, spans in saved.unmerged)
        leased = Positions(self._claim(saved.leased))
        self._holdings[member] = Holding(leased, unmerged, saved.backlog, Positions(saved.merged_steps))

    def _claim(self, spans: Spans) -> Spans:
        """Takes these positions out of the free set, and returns those of them that were free."""
        granted = self._free.extract(spans)
        self._frontier = max([self._frontier, *(stop for _, stop in granted)])
        return granted

    def _settle(self, holding: Holding) -> None:
        """Finishes the sequences that have left the backlog, or frees them if their step reached no fragment at all."""
        still_unmerged = ceil_div(holding.backlog, self._fragments)
        first_step = holding.unmerged.first_of_newest(still_unmerged)
        if first_step is not None and first_step not in holding.merged_steps:
            # A step is freed whole or not at all. Near the end, each piece of it would be padded to a step of its own.
            still_unmerged = holding.unmerged.size_after(first_step - 1)
        for step, spans in holding.unmerged.trim(still_unmerged):
            holding.merged_steps.extract([(0, step)])  # earlier steps are settled, and need not be remembered
            if step in holding.merged_steps:
                self._finish(spans)
            else:
                self._free_again(spans)

    def _finish(self, spans: Spans) -> None:
        """Marks these positions as done. Those beyond the budget are only counted, as padding."""
        within_budget = self._without_padding(spans)
        self._padding += size_of(spans) - size_of(within_budget)
        self._done.add(within_budget)
        self._news.add(within_budget)

    def _free_again(self, spans: Spans) -> None:
        """Frees positions whose steps were lost, except for padding and for those that are done anyway."""
        if spans:
            self._free.add(without(self._without_padding(spans), self._done.spans))
            self.is_recounted = True

    def _without_padding(self, spans: Spans) -> Spans:
        return without(spans, [(self.end, _BEYOND_ANY_POSITION)])
