"""Under `method.overlap=auto`: the overlap and the period that a set of links needs. The plan uses this too."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from diloco_cli.protocol.actions import LinkTimes
from diloco_cli.spec.algorithm import Method
from diloco_cli.spec.sections import Failure

_LINK_LOAD = 0.8  # the share of a link that rounds may fill, so that other messages fit and a queue drains
_JITTER = 0.5  # the share of its time by which a link may vary


class LinkSchedule(NamedTuple):
    """In seconds."""

    period: float
    longest_period: float  # a link that needs more is not followed, and its island misses rounds
    quorum_link: float  # from a request to its answer, on the links of the quorum; slower islands are asked earlier
    slowest_link: float  # from a contribution to its update, on the slowest link that is followed
    spread: float  # how far apart two answers to one round can arrive

    @classmethod
    def of(cls, method: Method, failure: Failure, step: float, links: Sequence[LinkTimes]) -> Self:
        """`step` is the step time that rounds follow."""
        if not links:
            return cls(method.period * step, 0.0, 0.0, 0.0, step)
        quorum = sorted(links, key=lambda link: period_for(method, link))[: failure.quorum]
        least = max(method.period * step, period_for(method, quorum[-1]))
        longest = failure.max_unsynced_periods * least
        followed = [link for link in links if period_for(method, link) <= longest]
        period = max(least, *(period_for(method, link) for link in followed))
        spread = step + _JITTER * max(link.answer for link in followed)
        slowest = max(link.answer + link.download for link in followed)
        return cls(period, longest, max(link.answer for link in quorum), slowest, spread)


def period_for(method: Method, link: LinkTimes) -> float:
    """The shortest in which the link carries every fragment, and no round takes more than half of it."""
    carrying = method.fragments * max(link.upload, link.download) / _LINK_LOAD
    return max(carrying, 2 * (link.answer + link.download))
