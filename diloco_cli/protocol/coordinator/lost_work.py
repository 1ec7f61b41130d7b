"""Warns when over a tenth of the islands' work does not reach the global model, and says what would help."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from diloco_cli.protocol.actions import ActionQueue
from diloco_cli.protocol.coordinator.membership import Member, Membership
from diloco_cli.protocol.coordinator.pacing import Pacing
from diloco_cli.protocol.link_schedule import period_for
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.protocol.work_ledger import WorkLedger

_TOLERATED_SHARE = 0.1
# Work is judged over this long, so that the loss of one island, or one hiccup, raises no warning.
_SPAN_CYCLES = 5
_SPAN_SECONDS = 20
_REPEAT_SECONDS = 600


@dataclass
class _Span:
    """What became of the tokens that were settled since `began`."""

    began: float
    rounds: int = 0
    kept: float = 0.0
    lost_to_faults: float = 0.0
    missed: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # by island

    @property
    def lost_share(self) -> float:
        lost = self.lost_to_faults + sum(self.missed.values())
        return lost / (lost + self.kept) if lost else 0.0


class LostWork:
    """Adds up kept and lost tokens over spans of several cycles, and judges each span at its end."""

    def __init__(
        self, settings: ProtocolSettings, membership: Membership, pacing: Pacing, actions: ActionQueue
    ) -> None:
        self._method = settings.method
        self._membership = membership
        self._pacing = pacing
        self._actions = actions
        self._ledger = WorkLedger(settings.method.fragments)
        self._last_warning = -math.inf
        self._span: _Span | None = None

    def stepped(self, member: Member) -> None:
        self._ledger.trained(member.name, self._membership.tokens_per_step(member))

    def leave(self, member: Member) -> None:
        unmerged = self._ledger.write_off(member.name)
        if self._span:
            self._span.lost_to_faults += unmerged

    def merged(self, fragment: int, members: list[Member], now: float) -> None:
        """Counts a round that has merged the `members`, and ends the span if it is long enough."""
        kept, missed = self._ledger.settle(fragment, [member.name for member in members])
        if self._span is None:
            self._span = _Span(now)
        span = self._span
        span.kept += kept
        span.rounds += 1
        for island, tokens in missed.items():
            span.missed[island] += tokens

        if span.rounds >= _SPAN_CYCLES * self._method.fragments and now >= span.began + _SPAN_SECONDS:
            self._span = _Span(now)
            self._warn_if_wasteful(span, now)

    def _warn_if_wasteful(self, span: _Span, now: float) -> None:
        if span.lost_share > _TOLERATED_SHARE and now >= self._last_warning + _REPEAT_SECONDS:
            self._last_warning = now
            message = f"{span.lost_share:.0%} of recent training did not reach the global model: {self._cause(span)}"
            self._actions.record("warning", message=message, lost_share=span.lost_share)

    def _cause(self, span: _Span) -> str:
        """Returns the main reason for which the span's work was lost, with a remedy."""
        late = [member for member in self._membership.training if span.missed[member.name]]
        if not late or span.lost_to_faults > sum(span.missed.values()):
            return "islands are being lost with their unmerged steps. A lower method.period loses less with each"
        return self._why_late(max(late, key=lambda member: span.missed[member.name]))

    def _why_late(self, member: Member) -> str:
        """Returns why an island misses rounds, with a remedy."""
        method = self._method
        step_seconds = self._pacing.step_seconds
        if member.excluded:
            return f"{member.name} straggles, and rounds do not wait for it. Use failure.stragglers.action=report"
        if method.grace == 0:
            return "with method.grace=0, a round waits for nobody beyond its quorum. Raise method.grace"

        needed_seconds = period_for(method, member.link)
        if needed_seconds > self._pacing.period_seconds and not self._pacing.follows(member):
            remedy = "Compress more, or raise method.period" if method.follows_links else "Use method.overlap=auto"
            return f"the link of {member.name} needs a period of {needed_seconds / step_seconds:.0f} steps. {remedy}"

        round_seconds = member.link.answer + self._pacing.sync_time.value
        is_overlap_a_limit = not (method.follows_links or method.is_synchronous)
        if is_overlap_a_limit and round_seconds > (method.overlap_steps - 1) * step_seconds:
            return (
                f"the link of {member.name} and the merge take {round_seconds:.2g} s of the "
                f"{method.overlap_steps * step_seconds:.2g} s that method.overlap={method.overlap} allows. "
                "Use method.overlap=auto"
            )
        return (
            f"{member.name} misses the most rounds, because its steps are slow or uneven. "
            f"Raise failure.quorum to {len(self._membership.training)} to make rounds wait for every island"
        )
