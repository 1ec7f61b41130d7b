"""The overlap and the period that the links and the islands need, under `method.overlap=auto`."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from diloco_cli.protocol.actions import LinkTimes
from diloco_cli.spec.algorithm import Method
from diloco_cli.spec.sections import Failure

_LINK_LOAD = 0.8  # the share of a link that rounds may fill, so that other messages fit and a queue drains
_JITTER = 0.5  # the share of its time by which a link may vary


class LinkSchedule(NamedTuple):
    """The timing of rounds that suits a set of links. Every field is in seconds."""

    period: float
    longest_period: float  # a link that needs more is not followed, and its island misses rounds
    quorum_link: float  # from a request to its answer, on the links of the quorum; slower islands are asked earlier
    slowest_link: float  # from a contribution to its update, on the slowest link that is followed
    spread: float  # how far apart two answers to one round can arrive

    @classmethod
    def of(
        cls, method: Method, failure: Failure, step: float, links: Sequence[LinkTimes], step_times: Iterable[float]
    ) -> Self:
        """Returns the schedule for these links. Rounds follow the time `step`, and the islands have `step_times`."""
        # A slow island is asked early, and by at most half a period. One that is far too slow misses rounds instead.
        for_steps = [2 * (seconds - step) for seconds in step_times]
        longest_for_steps = failure.max_unsynced_periods * method.period * step
        period = max([method.period * step, *(seconds for seconds in for_steps if seconds <= longest_for_steps)])
        if not links:
            return cls(period, longest_period=0.0, quorum_link=0.0, slowest_link=0.0, spread=step)

        quickest_first = sorted(links, key=lambda link: period_for(method, link))
        quorum = quickest_first[: failure.quorum]
        shortest_period = max(method.period * step, period_for(method, quorum[-1]))
        longest_period = failure.max_unsynced_periods * shortest_period

        followed = [link for link in links if period_for(method, link) <= longest_period]
        return cls(
            period=max(period, *(period_for(method, link) for link in followed)),
            longest_period=longest_period,
            quorum_link=max(link.answer for link in quorum),
            slowest_link=max(link.answer + link.download for link in followed),
            spread=step + _JITTER * max(link.answer for link in followed),
        )


def period_for(method: Method, link: LinkTimes) -> float:
    """Returns the shortest period, in seconds, that a link can keep up with.

    The link has to carry every fragment once in a period, and no round may take more than half of the period.
    """
    carrying_seconds = method.fragments * max(link.upload, link.download) / _LINK_LOAD
    round_seconds = link.answer + link.download
    return max(carrying_seconds, 2 * round_seconds)
