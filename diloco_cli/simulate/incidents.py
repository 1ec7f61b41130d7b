"""When an island's hardware can train. Both levels of detail get the same incidents from the same seed."""

import heapq
import math
import random
from collections.abc import Iterator
from typing import NamedTuple

from diloco_cli.simulate.scenario import IslandHardware, Scenario

DAY_SECONDS = 86400


class Uptime(NamedTuple):
    start: float
    end: float
    share: float  # of its chips
    slowdown: float
    follows_pause: bool
    is_in_place: bool = False  # that pause was a crash alone, after which the same hosts start again


def uptimes(scenario: Scenario, hardware: IslandHardware) -> Iterator[Uptime]:
    """Endless. A pause absorbs the failures and repairs that fall inside it."""
    spec = scenario.spec
    settings = scenario.spec.simulate
    draw = random.Random(f"{spec.seed} {hardware.island.name}")
    slice_rate = (
        hardware.chips / hardware.slices / (settings.chip_mtbf_days * DAY_SECONDS) if settings.chip_mtbf_days else 0
    )
    shrinks = settings.elastic and hardware.slices > 1

    def after(mean: float | None) -> float:
        return draw.expovariate(1 / mean) if mean else math.inf

    def repair_seconds() -> float:
        weibull = -math.log1p(-min(draw.random() ** (1 / settings.repair_exponent), 1 - 1e-16))
        return settings.repair_seconds * weibull ** (1 / settings.repair_shape)

    preempt_mean, straggle_mean, crash_mean = (
        hours and 3600 * hours for hours in (settings.preempt_hours, settings.straggle_hours, settings.crash_hours)
    )
    preemption = after(preempt_mean)
    change_of_speed = after(straggle_mean)
    crash = after(crash_mean)
    now = 0.0
    start = 0.0
    slowdown = 1.0
    follows_pause = False
    is_in_place = False
    repairs: list[float] = []
    while True:
        working = hardware.slices - len(repairs)
        failure = now + after(1 / (slice_rate * working) if slice_rate * working else None)
        repair = repairs[0] if repairs else math.inf
        now = min(failure, repair, preemption, change_of_speed, crash)
        if now > start and working:
            yield Uptime(start, now, working / hardware.slices, slowdown, follows_pause, follows_pause and is_in_place)
            follows_pause = False
        pause = scenario.reconfigure_seconds if shrinks else scenario.restart_seconds
        if now == change_of_speed:
            slowdown = spec.chaos.slowdown if slowdown == 1 else 1.0
            change_of_speed = now + after(straggle_mean if slowdown == 1 else settings.straggle_seconds)
            start = max(start, now)
            continue
        is_in_place = now == crash and (is_in_place or not follows_pause)
        if now == crash:
            pause = scenario.restart_in_place_seconds
            crash = now + after(crash_mean)
        elif now == preemption:
            start = max(start, now + after(settings.absent_seconds) + scenario.restart_seconds)
            preemption = start + after(preempt_mean)
        elif now == repair:
            heapq.heappop(repairs)
        elif shrinks:
            heapq.heappush(repairs, now + repair_seconds())
        start = now + pause if now >= start else start
        follows_pause = True
