"""When an island's hardware can train. Both levels of detail get the same incidents from the same seed."""

import heapq
import math
import random
from collections.abc import Iterator
from typing import NamedTuple

from diloco_cli.simulate.scenario import IslandHardware, Scenario

DAY_SECONDS = 86400
_HOUR_SECONDS = 3600


class Uptime(NamedTuple):
    """A stretch of time in which an island can train, with the same chips and at the same speed."""

    start: float
    end: float
    share: float  # of its chips that work
    slowdown: float
    follows_pause: bool  # false if it only continues the last uptime at another speed
    is_in_place: bool = False  # that pause was a crash alone, after which the same hosts start again


def uptimes(scenario: Scenario, hardware: IslandHardware) -> Iterator[Uptime]:
    """Yields the uptimes of one island without end. A pause absorbs the failures and repairs that fall inside it."""
    spec = scenario.spec
    settings = spec.simulate
    generator = random.Random(f"{spec.seed} {hardware.island.name}")
    shrinks = settings.elastic and hardware.slices > 1
    slice_failure_rate = 0.0  # per second, of one slice
    if settings.chip_mtbf_days:
        slice_failure_rate = hardware.chips / hardware.slices / (settings.chip_mtbf_days * DAY_SECONDS)
    preempt_mean = _in_seconds(settings.preempt_hours)
    straggle_mean = _in_seconds(settings.straggle_hours)
    crash_mean = _in_seconds(settings.crash_hours)

    def draw_wait(mean_seconds: float | None) -> float:
        """Draws the time until an incident from an exponential distribution. Without a mean, it never comes."""
        return generator.expovariate(1 / mean_seconds) if mean_seconds else math.inf

    def draw_repair_seconds() -> float:
        """Draws from an exponentiated Weibull distribution, by inverting its distribution function."""
        quantile = min(generator.random() ** (1 / settings.repair_exponent), 1 - 1e-16)
        exponential = -math.log1p(-quantile)
        return settings.repair_seconds * exponential ** (1 / settings.repair_shape)

    next_preemption = draw_wait(preempt_mean)
    next_change_of_speed = draw_wait(straggle_mean)
    next_crash = draw_wait(crash_mean)
    repairs: list[float] = []  # a heap of the times at which failed slices are back
    now = 0.0
    start = 0.0  # of the next uptime
    slowdown = 1.0
    follows_pause = False
    is_in_place = False
    while True:
        # The uptime lasts until the next incident of any kind.
        working_slices = hardware.slices - len(repairs)
        failure_rate = slice_failure_rate * working_slices
        next_failure = now + draw_wait(1 / failure_rate if failure_rate else None)
        next_repair = repairs[0] if repairs else math.inf
        now = min(next_failure, next_repair, next_preemption, next_change_of_speed, next_crash)
        if now > start and working_slices:
            share = working_slices / hardware.slices
            yield Uptime(start, now, share, slowdown, follows_pause, is_in_place=follows_pause and is_in_place)
            follows_pause = False

        if now == next_change_of_speed:
            slowdown = spec.chaos.slowdown if slowdown == 1 else 1.0
            next_change_of_speed = now + draw_wait(straggle_mean if slowdown == 1 else settings.straggle_seconds)
            start = max(start, now)
            continue

        # Every other incident pauses the island.
        pause = scenario.reconfigure_seconds if shrinks else scenario.restart_seconds
        has_only_crashed_so_far = is_in_place or not follows_pause
        is_in_place = now == next_crash and has_only_crashed_so_far
        if now == next_crash:
            pause = scenario.restart_in_place_seconds
            next_crash = now + draw_wait(crash_mean)
        elif now == next_preemption:
            start = max(start, now + draw_wait(settings.absent_seconds) + scenario.restart_seconds)
            next_preemption = start + draw_wait(preempt_mean)
        elif now == next_repair:
            heapq.heappop(repairs)
        elif shrinks:  # a slice has failed. An island that cannot shrink restarts on a spare one
            heapq.heappush(repairs, now + draw_repair_seconds())
        if now >= start:
            start = now + pause
        follows_pause = True


def _in_seconds(hours: float | None) -> float | None:
    return _HOUR_SECONDS * hours if hours else None
