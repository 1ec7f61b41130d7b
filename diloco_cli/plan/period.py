"""The period that `method.period=auto` stands for, and the fragments that go with it.

A run ends close to data-parallel training's loss if it has many cycles. So it gets the longest period that leaves it
enough of them, unless its links, its machines or its prices cannot afford one so short.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from diloco_cli.algorithm.integers import ceil_div
from diloco_cli.plan.step_time import StepTime
from diloco_cli.plan.syncer_machines import SyncerMachines
from diloco_cli.spec.algorithm import (
    BITS_PER_VALUE,
    USUAL_PERIOD,
    BuiltInCompression,
    usual_unsynced_periods,
)
from diloco_cli.spec.hardware import GIGABIT_BYTES
from diloco_cli.spec.prices import egress_price, hourly_price_of_pools
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.weights import Weight, parameters_in, trained

_ENOUGH_CYCLES = 1000
_LONGEST_PERIOD = 10 * USUAL_PERIOD  # a link that really needs more stretches it during the run
_LARGEST_FRAGMENT = 2**25  # in parameters; moving a fragment takes several copies of it
_LOAD = 0.5  # the share of a link or of the syncer that rounds may fill, so that a new island can still catch up
_MARGIN = 0.1  # of a step, for what the estimates leave out
_OVERHEAD = 0.1  # the share of the islands' time, and of their price, that syncing may take
_ROUND_SECONDS = 0.012  # that a round takes of an island's host, whatever its size
# Contributing a value and applying its update is bound by memory, and takes as long as this much arithmetic.
_EXCHANGE_FLOPS = {"cpu": 300, "gpu": 5000, "tpu": 5000}


class Period(NamedTuple):
    steps: int
    reason: str  # such as "the shortest that the syncer can hide"


def chosen_period(spec: RunSpec, weights: Sequence[Weight]) -> Period:
    """Returns the period for a run whose budget is known."""
    for_the_loss = min(USUAL_PERIOD, max(1, spec.steps // _ENOUGH_CYCLES))
    reason = f"as long as it can be while the run has {_ENOUGH_CYCLES:,} cycles"
    if for_the_loss == USUAL_PERIOD:
        reason = "the usual one, which leaves this run enough cycles"
    elif spec.steps < _ENOUGH_CYCLES:
        reason = "the shortest, since the run has few steps"
    longest = max([Period(for_the_loss, reason), *_Limits(spec, weights).all()], key=lambda period: period.steps)
    return longest._replace(steps=min(longest.steps, _LONGEST_PERIOD))


def chosen_fragments(period: int, weights: Sequence[Weight]) -> int:
    """Returns enough fragments for a round in each step, up to the usual number, and more for a large model."""
    return max(min(period, USUAL_PERIOD), _fewest_fragments(weights))


def _fewest_fragments(weights: Sequence[Weight]) -> int:
    parameters = parameters_in(trained(weights))
    return min(USUAL_PERIOD, ceil_div(parameters, _LARGEST_FRAGMENT))


class _Limits:
    """Works out the shortest period that each part of a run can afford."""

    def __init__(self, spec: RunSpec, weights: Sequence[Weight]) -> None:
        self._spec = spec
        self._weights = weights
        self._parameters = parameters_in(trained(weights))
        self._step_time = StepTime(spec, weights)
        self._shapes = [spec.shape_of(pool) for pool in spec.pools.values()]
        quickest_step = min(map(self._step_time.seconds, self._shapes))
        self._step_seconds = max(quickest_step, _ROUND_SECONDS)  # a small model's step waits for its host
        # The bytes of one island in one cycle.
        self._bytes_up = self._encoded_bytes(spec.compression.codec)
        self._bytes_down = self._encoded_bytes(spec.compression.download or spec.compression.codec)

    def all(self) -> Iterator[Period]:
        method = self._spec.method
        if not method.follows_links:
            yield Period(2 * method.overlap_steps, f"twice method.overlap={method.overlap}")
        if not method.follows_links and not method.is_synchronous:
            yield Period(USUAL_PERIOD, "the usual one, since with a fixed overlap it cannot stretch for a slow island")
        if self._spec.declared_islands == 1:
            yield Period(USUAL_PERIOD, "the usual one, since a single island gains nothing from merging sooner")
        yield from self._of_links()
        yield self._at_least(self._syncer_seconds(), "the syncer can hide")
        # These two only weigh one cost against another, so they never ask for more than the usual period.
        yield self._at_least(self._exchange_seconds(), "the islands have time for", USUAL_PERIOD)
        yield self._at_least(self._egress_seconds(), f"keeps egress within {_OVERHEAD:.0%} of the price", USUAL_PERIOD)

    def _at_least(self, cycle_seconds: float, limit: str, at_most: int = sys.maxsize) -> Period:
        steps = min(at_most, 1 + math.floor(cycle_seconds / self._step_seconds + _MARGIN))
        return Period(steps, f"the shortest that {limit}")

    def _encoded_bytes(self, codec: object) -> float:
        """Returns the size of the model in this codec. A plug-in is taken to compress nothing."""
        compression = self._spec.compression
        bits = BITS_PER_VALUE.get(codec, 32) if isinstance(codec, str) else 32
        if codec == "sparse" and isinstance(compression, BuiltInCompression):
            bits = compression.sparse_bits_per_value
        return self._parameters * bits / 8

    def _carrying_seconds(self, gbps: float) -> float:
        """Returns the time that one island's bytes of a cycle take at this rate, in the busier direction."""
        return max(self._bytes_up, self._bytes_down) / GIGABIT_BYTES / gbps

    def _of_links(self) -> list[Period]:
        """Returns the shortest period for each declared link. The syncer measures the others, and adapts to them.

        A link that is far slower than the rest is left out, as the syncer will leave it out.
        """
        spec = self._spec
        links = [spec.link_of(island.pool) for island in spec.islands]
        periods = []
        for link in dict.fromkeys(links):
            gbps = (link.gbps or math.inf) / links.count(link)
            carrying_seconds = self._carrying_seconds(gbps)
            round_trip = (link.rtt_ms or 0) / 1e3
            periods.append(self._at_least((carrying_seconds + round_trip) / _LOAD, f"the link of {link.name} can hide"))
        quickest = min(period.steps for period in periods)
        return [period for period in periods if period.steps <= quickest * usual_unsynced_periods(quickest)]

    def _syncer_seconds(self) -> float:
        """Returns the shortest cycle that the syncer's cores and network cards allow."""
        syncer = SyncerMachines(self._spec)
        merging_seconds = syncer.merge_seconds(self._parameters)
        carrying_seconds = self._spec.declared_islands * self._carrying_seconds(syncer.gbps)
        return max(merging_seconds, carrying_seconds) / _LOAD

    def _exchange_seconds(self) -> float:
        """Returns the shortest cycle in which the islands spend little of their own time on rounds."""
        on_devices = max(
            self._parameters * _EXCHANGE_FLOPS[shape.chip.platform] / self._step_time.flops_per_second(shape)
            for shape in self._shapes
        )
        if on_devices < _ROUND_SECONDS:  # any period has a round in each step, which takes longer than that
            on_devices = 0.0
        fragments = _fewest_fragments(self._weights)
        # Several rounds in one step are worth it only if steps are long.
        on_hosts = min((fragments - 1) * self._step_seconds, fragments * _ROUND_SECONDS / _OVERHEAD)
        return max(on_devices / _OVERHEAD, on_hosts)

    def _egress_seconds(self) -> float:
        """Returns the shortest cycle in which the traffic costs little beside the islands, or 0 if they are free."""
        price_per_second = hourly_price_of_pools(self._spec) / 3600
        if not price_per_second:
            return 0.0
        return egress_price(self._spec, self._bytes_up, self._bytes_down) / _OVERHEAD / price_per_second
