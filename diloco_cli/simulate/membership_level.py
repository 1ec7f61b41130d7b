"""The fast path: only who is up is simulated, and between two changes everything runs at a steady rate."""

import heapq
import math

import msgspec

from diloco_cli.simulate.incidents import DAY_SECONDS, Uptime, uptimes
from diloco_cli.simulate.scenario import Outcome, Scenario

_LONGEST_SECONDS = 365 * DAY_SECONDS  # of a run that goes until its budget is used; the rest is extrapolated


class MembershipSimulation:
    """Of `method=decoupled`. The classes below have what differs under the others."""

    @staticmethod
    def of(scenario: Scenario) -> "MembershipSimulation":
        kinds = {"decoupled": MembershipSimulation, "data_parallel": _DataParallel}
        return kinds.get(scenario.spec.method.name, _Synchronous)(scenario)

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._spec = scenario.spec
        self._slots = scenario.active
        self._uptimes = [uptimes(scenario, hardware) for hardware in self._slots]
        self._running: dict[int, Uptime] = {}
        self._since = [0.0] * len(self._slots)  # when each last came back
        self._changes: list[
            tuple[float, int, Uptime | None]
        ] = []  # for each slot: its next uptime begins, or this ends
        self._standbys = [0.0] * (len(scenario.units) - len(self._slots))  # when each is free
        self._now = self._kept = self._up = self._tokens = self._rounds = self._contributions = 0.0
        self._interruptions = 0
        self._copies = 0.0
        for slot, each in enumerate(self._uptimes):
            self._begin(slot, next(each))

    def run(self) -> Outcome:
        scenario = self._scenario
        budget = self._spec.budget
        horizon, goal = (scenario.horizon, math.inf) if scenario.horizon else (_LONGEST_SECONDS, budget)
        while self._advance(min(self._changes[0][0], horizon), goal) and self._now < horizon:
            _, slot, uptime = heapq.heappop(self._changes)
            self._begin(slot, uptime) if uptime else self._end(slot)
        sizes = scenario.sizes
        return Outcome(
            goodput=max(0.0, self._kept) / self._now / sum(hardware.chips for hardware in self._slots),
            uptime=self._up / self._now,
            islands_per_round=self._contributions / self._rounds if self._rounds else None,
            bytes_up=round(self._contributions * sizes.contribution),
            bytes_down=round(self._contributions * sizes.update) + round(self._copies * sizes.fragments * sizes.exact),
            interruptions=self._interruptions,
            seconds=self._now,
            seconds_to_finish=self._now * budget / self._tokens if self._tokens > 0 else None,
        )

    def _step_seconds(self) -> dict[int, float]:
        return {slot: self._slots[slot].step_seconds * uptime.slowdown for slot, uptime in self._running.items()}

    def _pace(self, own: dict[int, float]) -> float:
        """The step time that rounds follow."""
        return sorted(own.values())[: self._spec.failure.quorum][-1]

    def _cycle_seconds(self, pace: float) -> float:
        method = self._spec.method
        return max(method.period * pace, method.fragments * self._scenario.round_seconds)

    def _advance(self, until: float, goal: float) -> bool:
        """False if the goal in tokens is reached first."""
        method = self._spec.method
        seconds = until - self._now
        own = self._step_seconds()
        if len(own) < min(self._spec.failure.quorum, len(self._slots)):
            self._now = until
            return True
        pace = self._pace(own)
        tokens = 0.0
        chips = 0.0
        for slot, uptime in self._running.items():
            hardware = self._slots[slot]
            (step, useful) = self._step_and_useful_share(own[slot], pace)
            tokens += hardware.step_tokens * uptime.share / step
            chips += hardware.chips * uptime.share * useful
        goes_on = self._tokens + tokens * seconds < goal
        seconds = seconds if goes_on else (goal - self._tokens) / tokens
        rounds = seconds * method.fragments / self._cycle_seconds(pace)
        self._now = until if goes_on else self._now + seconds
        self._up += seconds
        self._kept += chips * seconds
        self._tokens += tokens * seconds
        self._rounds += rounds
        self._contributions += rounds * len(own)
        return goes_on

    def _begin(self, slot: int, uptime: Uptime) -> None:
        self._running[slot] = uptime
        self._since[slot] = self._now if uptime.follows_pause else self._since[slot]
        heapq.heappush(self._changes, (uptime.end, slot, None))

    def _end(self, slot: int) -> None:
        uptime = next(self._uptimes[slot])
        scenario = self._scenario
        if not uptime.follows_pause:
            self._begin(slot, uptime)
            return
        self._interruptions += 1
        ready = uptime.start
        if scenario.restarts:
            self._lose_work(slot)
            copy = self._slots[slot].copy_seconds
            catching_up = self._slots[slot].catch_up_seconds(ready - self._now, uptime.is_in_place)
            self._copies += self._share_of_a_copy(ready + catching_up - self._now) if uptime.is_in_place else 1
            ready += catching_up
            while ready >= uptime.end:
                uptime = next(self._uptimes[slot])
                ready = uptime.start + copy if uptime.follows_pause else ready
            promoted = self._now + self._spec.failure.heartbeat_seconds
            if self._standbys and self._standbys[0] <= self._now and promoted < ready:
                heapq.heapreplace(self._standbys, ready)
                ready = promoted
        del self._running[slot]
        heapq.heappush(self._changes, (ready, slot, uptime._replace(follows_pause=True)))

    def _share_of_a_copy(self, missed_seconds: float) -> float:
        """That the updates of so long a time amount to."""
        sizes = self._scenario.sizes
        cycle = self._cycle_seconds(self._pace(self._step_seconds()))
        is_replayed = sizes.exact and self._spec.checkpoint.anchors_dir
        return min(1.0, missed_seconds / cycle * sizes.update / sizes.exact) if is_replayed else 1.0

    def _lose_work(self, slot: int) -> None:
        """Since the last time that it was safe: on average, half of the time between two. It is done again."""
        own = self._step_seconds()
        pace = self._pace(own)
        period = self._seconds_at_risk(pace)
        worked = self._now - self._since[slot]
        lost = period / 2 if worked >= period else worked * (1 - worked / period / 2)
        self._kept -= self._slots[slot].chips * self._running[slot].share * lost
        step, _ = self._step_and_useful_share(own[slot], pace)
        self._tokens -= self._slots[slot].step_tokens * self._running[slot].share * lost / step

    def _seconds_at_risk(self, pace: float) -> float:
        return self._cycle_seconds(pace)

    def _step_and_useful_share(self, own: float, pace: float) -> tuple[float, float]:
        return own, 1


class _Synchronous(MembershipSimulation):
    def _pace(self, own: dict[int, float]) -> float:
        return max(own.values()) + self._scenario.exposed_seconds

    def _step_and_useful_share(self, own: float, pace: float) -> tuple[float, float]:
        return pace, own / pace

    def _lose_work(self, slot: int) -> None:
        """The others also wait until the island is given up."""
        super()._lose_work(slot)
        waiting = sum(self._slots[other].chips * each.share for other, each in self._running.items() if other != slot)
        self._kept -= waiting * min(self._spec.failure.heartbeat_seconds, self._scenario.restart_seconds)


class _DataParallel(_Synchronous):
    def run(self) -> Outcome:
        return msgspec.structs.replace(super().run(), islands_per_round=None)

    def _step_and_useful_share(self, own: float, pace: float) -> tuple[float, float]:
        return pace, 1  # a step includes its all-reduce, however long that takes

    def _seconds_at_risk(self, pace: float) -> float:
        """The slices that an elastic run keeps hold all of its state."""
        return pace if self._spec.simulate.elastic else max(pace, self._spec.checkpoint.every_seconds)
