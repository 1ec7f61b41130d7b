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
        return lost and lost / (lost + self.kept)


class LostWork:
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
        kept, missed = self._ledger.settle(fragment, [member.name for member in members])
        span = self._span = self._span or _Span(now)
        span.kept, span.rounds = span.kept + kept, span.rounds + 1
        for island, tokens in missed.items():
            span.missed[island] += tokens
        if span.rounds < _SPAN_CYCLES * self._method.fragments or now < span.began + _SPAN_SECONDS:
            return
        self._span = _Span(now)
        if span.lost_share > _TOLERATED_SHARE and now >= self._last_warning + _REPEAT_SECONDS:
            self._last_warning = now
            message = f"{span.lost_share:.0%} of recent training did not reach the global model: {self._cause(span)}"
            self._actions.record("warning", message=message, lost_share=span.lost_share)

    def _cause(self, span: _Span) -> str:
        late = [member for member in self._membership.training if span.missed[member.name]]
        if not late or span.lost_to_faults > sum(span.missed.values()):
            return "islands are being lost with their unmerged steps. A lower method.period loses less with each"
        worst = max(late, key=lambda member: span.missed[member.name])
        method = self._method
        pacing = self._pacing
        link = worst.link
        step = pacing.step_seconds
        round_seconds = link.answer + pacing.sync_time.value
        if worst.excluded:
            return f"{worst.name} straggles, and rounds do not wait for it. Use failure.stragglers.action=report"
        if method.grace == 0:
            return "with method.grace=0, a round waits for nobody beyond its quorum. Raise method.grace"
        needed = period_for(method, link)
        if needed > pacing.period_seconds and not pacing.follows(worst):
            remedy = "Compress more, or raise method.period" if method.follows_links else "Use method.overlap=auto"
            return f"the link of {worst.name} needs a period of {needed / step:.0f} steps. {remedy}"
        if not (method.follows_links or method.is_synchronous) and round_seconds > (method.overlap_steps - 1) * step:
            return (
                f"the link of {worst.name} and the merge take {round_seconds:.2g} s of the "
                f"{method.overlap_steps * step:.2g} s that method.overlap={method.overlap} allows. "
                "Use method.overlap=auto"
            )
        return (
            f"{worst.name} misses the most rounds, because its steps are slow or uneven. "
            f"Raise failure.quorum to {len(self._membership.training)} to make rounds wait for every island"
        )
