"""The fast path: only who is up is simulated, and between two changes everything runs at a steady rate."""

import heapq
import math

import msgspec

from diloco_cli.simulate.incidents import DAY_SECONDS, Uptime, uptimes
from diloco_cli.simulate.scenario import Outcome, Scenario

_LONGEST_SECONDS = 365 * DAY_SECONDS  # of a run that goes until its budget is used; the rest is extrapolated


class MembershipSimulation:
    """Simulates `method=decoupled`. The subclasses below have what differs under the other methods.

    A *slot* is the place of one active island, and is named by its index.
    """

    @staticmethod
    def of(scenario: Scenario) -> "MembershipSimulation":
        """Returns the simulation that suits the scenario's method."""
        kinds = {"decoupled": MembershipSimulation, "data_parallel": _DataParallel}
        return kinds.get(scenario.spec.method.name, _Synchronous)(scenario)

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._spec = scenario.spec
        self._slots = scenario.active
        self._uptimes = [uptimes(scenario, hardware) for hardware in self._slots]
        self._running: dict[int, Uptime] = {}  # by slot, for those that are up
        self._up_since = [0.0] * len(self._slots)  # when each slot last came back
        # A heap with each slot's next change: its time, the slot, and the uptime that begins, or None if one ends.
        self._changes: list[tuple[float, int, Uptime | None]] = []
        self._standbys = [0.0] * (len(scenario.units) - len(self._slots))  # a heap of the times at which they are free
        self._now = 0.0

        # The totals so far.
        self._kept_chip_seconds = 0.0
        self._up_seconds = 0.0
        self._tokens = 0.0
        self._rounds = 0.0
        self._contributions = 0.0
        self._interruptions = 0
        self._copies = 0.0  # of the whole model, which returning islands have downloaded

        for slot, timeline in enumerate(self._uptimes):
            self._begin(slot, next(timeline))

    def run(self) -> Outcome:
        """Simulates until the horizon, or without one until the budget is used, and returns the totals."""
        scenario = self._scenario
        budget = self._spec.budget
        horizon = scenario.horizon or _LONGEST_SECONDS
        goal_tokens = math.inf if scenario.horizon else budget
        while True:
            next_change, _, _ = self._changes[0]
            goes_on = self._advance(min(next_change, horizon), goal_tokens)
            if not goes_on or self._now >= horizon:
                break
            _, slot, uptime = heapq.heappop(self._changes)
            if uptime:
                self._begin(slot, uptime)
            else:
                self._end(slot)
        sizes = scenario.sizes
        return Outcome(
            goodput=max(0.0, self._kept_chip_seconds) / self._now / sum(hardware.chips for hardware in self._slots),
            uptime=self._up_seconds / self._now,
            islands_per_round=self._contributions / self._rounds if self._rounds else None,
            bytes_up=round(self._contributions * sizes.contribution),
            bytes_down=round(self._contributions * sizes.update) + round(self._copies * sizes.fragments * sizes.exact),
            interruptions=self._interruptions,
            seconds=self._now,
            seconds_to_finish=self._now * budget / self._tokens if self._tokens > 0 else None,
        )

    def _step_seconds(self) -> dict[int, float]:
        """Returns, for each slot that is up, the time that its step takes if it waits for nobody."""
        return {slot: self._slots[slot].step_seconds * uptime.slowdown for slot, uptime in self._running.items()}

    def _pace(self, step_seconds: dict[int, float]) -> float:
        """Returns the step time that rounds follow: that of the slowest island in the fastest quorum."""
        fastest_quorum = sorted(step_seconds.values())[: self._spec.failure.quorum]
        return fastest_quorum[-1]

    def _cycle_seconds(self, pace: float) -> float:
        """Returns the time in which every fragment has one round. The slower of the steps and the links sets it."""
        method = self._spec.method
        return max(method.period * pace, method.fragments * self._scenario.round_seconds)

    def _advance(self, until: float, goal_tokens: float) -> bool:
        """Trains at the present rates until that time. Returns False if it has stopped early, at `goal_tokens`."""
        step_seconds = self._step_seconds()
        has_quorum = len(step_seconds) >= min(self._spec.failure.quorum, len(self._slots))
        if not has_quorum:
            self._now = until
            return True

        pace = self._pace(step_seconds)
        tokens_per_second = 0.0
        useful_chips = 0.0
        for slot, uptime in self._running.items():
            hardware = self._slots[slot]
            actual_step_seconds, useful_share = self._step_and_useful_share(step_seconds[slot], pace)
            tokens_per_second += hardware.step_tokens * uptime.share / actual_step_seconds
            useful_chips += hardware.chips * uptime.share * useful_share

        seconds = until - self._now
        goes_on = self._tokens + tokens_per_second * seconds < goal_tokens
        if goes_on:
            self._now = until
        else:
            seconds = (goal_tokens - self._tokens) / tokens_per_second
            self._now += seconds

        rounds = seconds * self._spec.method.fragments / self._cycle_seconds(pace)
        self._up_seconds += seconds
        self._kept_chip_seconds += useful_chips * seconds
        self._tokens += tokens_per_second * seconds
        self._rounds += rounds
        self._contributions += rounds * len(step_seconds)
        return goes_on

    def _begin(self, slot: int, uptime: Uptime) -> None:
        """Lets the slot train, and schedules the end of its uptime."""
        self._running[slot] = uptime
        if uptime.follows_pause:
            self._up_since[slot] = self._now
        heapq.heappush(self._changes, (uptime.end, slot, None))

    def _end(self, slot: int) -> None:
        """Ends the slot's uptime. It goes straight on with the next, or is down until it can train again."""
        uptime = next(self._uptimes[slot])
        if not uptime.follows_pause:
            self._begin(slot, uptime)
            return

        self._interruptions += 1
        ready_at = uptime.start
        if self._scenario.restarts:
            self._lose_work(slot)
            ready_at, uptime = self._catch_up(slot, uptime)
            ready_at = self._bridge_with_standby(ready_at)
        del self._running[slot]
        heapq.heappush(self._changes, (ready_at, slot, uptime._replace(follows_pause=True)))

    def _catch_up(self, slot: int, uptime: Uptime) -> tuple[float, Uptime]:
        """Counts the download of a restarted island. Returns when it has the model, and the uptime that it is then in.

        A pause that comes before the download is complete makes it start again.
        """
        hardware = self._slots[slot]
        ready_at = uptime.start + hardware.catch_up_seconds(uptime.start - self._now, uptime.is_in_place)
        if uptime.is_in_place:
            self._copies += self._share_of_a_copy(ready_at - self._now)
        else:
            self._copies += 1
        while ready_at >= uptime.end:
            uptime = next(self._uptimes[slot])
            if uptime.follows_pause:
                ready_at = uptime.start + hardware.copy_seconds
        return ready_at, uptime

    def _bridge_with_standby(self, ready_at: float) -> float:
        """Returns when a slot trains again whose island is back at `ready_at`. A free standby may fill it sooner.

        In that case, the returning island becomes a standby in turn.
        """
        promoted_at = self._now + self._spec.failure.heartbeat_seconds
        has_free_standby = bool(self._standbys) and self._standbys[0] <= self._now
        if has_free_standby and promoted_at < ready_at:
            heapq.heapreplace(self._standbys, ready_at)
            return promoted_at
        return ready_at

    def _share_of_a_copy(self, missed_seconds: float) -> float:
        """Returns the size of the updates that an island misses in that time, as a share of a copy of the model.

        It is at most 1, which is also what an island that has not saved its anchors needs.
        """
        sizes = self._scenario.sizes
        cycle_seconds = self._cycle_seconds(self._pace(self._step_seconds()))
        is_replayed = sizes.exact and self._spec.checkpoint.anchors_dir
        return min(1.0, missed_seconds / cycle_seconds * sizes.update / sizes.exact) if is_replayed else 1.0

    def _lose_work(self, slot: int) -> None:
        """Takes the work that a failed island has done since it was last safe off the totals, to be done again.

        On average, that is half of the time between two such moments, and less for an island that has just come back.
        """
        hardware = self._slots[slot]
        share = self._running[slot].share
        step_seconds = self._step_seconds()
        pace = self._pace(step_seconds)
        at_risk = self._seconds_at_risk(pace)
        worked = self._now - self._up_since[slot]
        lost_seconds = at_risk / 2 if worked >= at_risk else worked * (1 - worked / at_risk / 2)

        self._kept_chip_seconds -= hardware.chips * share * lost_seconds
        actual_step_seconds, _ = self._step_and_useful_share(step_seconds[slot], pace)
        self._tokens -= hardware.step_tokens * share * lost_seconds / actual_step_seconds

    def _seconds_at_risk(self, pace: float) -> float:
        """Returns the time between two moments at which an island's work becomes safe from its failure."""
        return self._cycle_seconds(pace)

    def _step_and_useful_share(self, own_seconds: float, pace: float) -> tuple[float, float]:
        """Returns how long an island's step takes with any waiting, and the share of that time which is useful."""
        return own_seconds, 1


class _Synchronous(MembershipSimulation):
    """Simulates `streaming` and `diloco`, under which every island waits for the slowest."""

    def _pace(self, step_seconds: dict[int, float]) -> float:
        return max(step_seconds.values()) + self._scenario.exposed_seconds

    def _step_and_useful_share(self, own_seconds: float, pace: float) -> tuple[float, float]:
        return pace, own_seconds / pace

    def _lose_work(self, slot: int) -> None:
        """Takes off the lost work, and also the time for which the others wait until the failed island is given up."""
        super()._lose_work(slot)
        waiting_chips = sum(
            self._slots[other_slot].chips * uptime.share
            for other_slot, uptime in self._running.items()
            if other_slot != slot
        )
        waiting_seconds = min(self._spec.failure.heartbeat_seconds, self._scenario.restart_seconds)
        self._kept_chip_seconds -= waiting_chips * waiting_seconds


class _DataParallel(_Synchronous):
    """Simulates `data_parallel`, which has no rounds."""

    def run(self) -> Outcome:
        return msgspec.structs.replace(super().run(), islands_per_round=None)

    def _step_and_useful_share(self, own_seconds: float, pace: float) -> tuple[float, float]:
        return pace, 1  # a step includes its all-reduce, however long that takes

    def _seconds_at_risk(self, pace: float) -> float:
        """Returns the time between checkpoints, or one step if the run is elastic: its other slices hold all state."""
        return pace if self._spec.simulate.elastic else max(pace, self._spec.checkpoint.every_seconds)
