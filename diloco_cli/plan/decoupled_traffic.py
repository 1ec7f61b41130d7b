"""The traffic of `method=decoupled`, under which a slow link costs an island its work, and no step its time."""

import functools

from diloco_cli.plan.schema import LinkPlan
from diloco_cli.plan.traffic import SynchronousTraffic
from diloco_cli.protocol.actions import LinkTimes
from diloco_cli.protocol.link_schedule import LinkSchedule, period_for
from diloco_cli.spec.topology import SYNCER


class DecoupledTraffic(SynchronousTraffic):
    """The same messages as a synchronous method's, but no step waits. An island that is late loses its work instead."""

    exposed_seconds = 0.0

    @property
    def islands_per_round(self) -> int:
        late = sum(link.islands for link in self.links() if not self._keeps_up(link))
        return max(self.spec.failure.quorum, self.islands - late)

    def seconds_per_step(self, pool: str) -> float:
        return self.step_times[pool]

    def _pace(self, fastest_first: list[float]) -> float:
        return fastest_first[self.spec.failure.quorum - 1]

    def _times(self, link: LinkPlan) -> LinkTimes:
        transfer = self.transfer_seconds(link)
        return LinkTimes(round_trip=(link.rtt_ms or 0) / 1e3, upload=transfer, download=transfer)

    def _keeps_up(self, link: LinkPlan) -> bool:
        """Returns whether the link's islands are sure to be in time for every round."""
        period_seconds = self.spec.method.period * self.step_seconds
        return period_for(self.spec.method, self._times(link)) <= period_seconds and not self._is_grace_too_short

    @property
    def _is_grace_too_short(self) -> bool:
        """Whether the grace window may close before every island has answered.

        The window is what the quickest answer leaves of the overlap, and islands answer up to a step apart.
        """
        quickest = min(self._times(link).answer for link in self.links() if link.name != SYNCER)
        spare = max(1, self.spec.method.overlap_steps - 1) * self.step_seconds
        return self.islands > self.spec.failure.quorum and quickest > spare

    def _consequence(self, link: LinkPlan | None = None) -> str:
        return "Rounds will be late, or go without some islands."

    def _lateness(self, link: LinkPlan) -> str | None:
        problem = super()._lateness(link)
        if problem or not self._is_grace_too_short:
            return problem
        return (
            f"one takes {link.round_seconds:.2g} s, and what is left of method.overlap={self.spec.method.overlap} is "
            f"too short to wait for every island. {self._consequence(link)} {self._longer_overlap(link)}"
        )

    def _longer_overlap(self, link: LinkPlan) -> str:
        return "Use method.overlap=auto"


class LinkFollowingTraffic(DecoupledTraffic):
    """The traffic under `method.overlap=auto`, where the overlap and the period stretch to suit the links."""

    @functools.cached_property
    def _schedule(self) -> LinkSchedule:
        """The schedule that the coordinator would make from the islands' link times."""
        links = self.links()
        card_seconds = max((self.transfer_seconds(link) for link in links if link.name == SYNCER), default=0.0)
        times_by_island = []
        for link in links:
            if link.name != SYNCER:
                transfer = max(card_seconds, self.transfer_seconds(link))
                times = LinkTimes(self._times(link).round_trip, upload=transfer, download=transfer)
                times_by_island += [times] * link.islands
        spec = self.spec
        return LinkSchedule.of(spec.method, spec.failure, self.step_seconds, times_by_island, self.step_times.values())

    @property
    def overlap_seconds(self) -> float:
        slowest = max(link.round_seconds for link in self.links() if self._keeps_up(link))
        return slowest + self.spec.method.overlap_steps * self.step_seconds

    @property
    def period_steps(self) -> float:
        return round(self._schedule.period / self.step_seconds, 1)

    def _keeps_up(self, link: LinkPlan) -> bool:
        return period_for(self.spec.method, self._times(link)) <= self._schedule.longest_period

    def _consequence(self, link: LinkPlan | None = None) -> str:
        if link and self._keeps_up(link):
            return f"The period will stretch to {self.period_steps:.0f} steps."
        return super()._consequence()

    def _lateness(self, link: LinkPlan) -> str | None:
        if period_for(self.spec.method, self._times(link)) <= self.spec.method.period * self.step_seconds:
            return None
        return f"one takes {link.round_seconds:.2g} s. {self._consequence(link)} {self._way_out}"
