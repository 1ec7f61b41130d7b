"""The fast path: only who is up is simulated, and between two changes everything runs at a steady rate."""

import heapq
import math

from diloco_cli.simulate.incidents import DAY_SECONDS, Spell, spells
from diloco_cli.simulate.scenario import Outcome, Scenario

_LONGEST_SECONDS = 365 * DAY_SECONDS  # of a run that goes until its budget is used; the rest is extrapolated


class Membership:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario, self._spec, self._seats = scenario, scenario.spec, scenario.seats
        self._spells = [spells(scenario, unit) for unit in self._seats]
        self._running: dict[int, Spell] = {}
        self._since = [0.0] * len(self._seats)  # when each last came back
        self._changes: list[
            tuple[float, int, Spell | None]
        ] = []  # one for each seat: a spell begins, or its spell ends
        self._standbys = [0.0] * (len(scenario.units) - len(self._seats))  # when each is free
        self._now = self._kept = self._up = self._tokens = self._rounds = self._contributions = 0.0
        self._interruptions = self._copies = 0
        for seat, each in enumerate(self._spells):
            self._begin(seat, next(each))

    def run(self) -> Outcome:
        scenario, budget = self._scenario, self._spec.budget
        horizon, goal = (scenario.horizon, math.inf) if scenario.horizon else (_LONGEST_SECONDS, budget)
        while self._advance(min(self._changes[0][0], horizon), goal) and self._now < horizon:
            _, seat, spell = heapq.heappop(self._changes)
            self._begin(seat, spell) if spell else self._end(seat)
        sizes, has_syncer = scenario.sizes, self._spec.method.has_syncer
        moved = round(self._contributions * sizes.encoded) if has_syncer else 0
        return Outcome(
            goodput=max(0.0, self._kept) / self._now / sum(unit.chips for unit in self._seats),
            uptime=self._up / self._now,
            islands_per_round=self._contributions / self._rounds if has_syncer and self._rounds else None,
            bytes_up=moved,
            bytes_down=moved + self._copies * sizes.fragments * sizes.exact,
            interruptions=self._interruptions,
            seconds=self._now,
            seconds_to_finish=self._now * budget / self._tokens if self._tokens > 0 else None,
        )

    def _step_seconds(self) -> dict[int, float]:
        return {seat: self._seats[seat].step_seconds * spell.slowdown for seat, spell in self._running.items()}

    def _pace(self, own: dict[int, float]) -> float:
        """The step time that rounds follow."""
        if self._spec.method.blocking:
            return max(own.values()) + self._scenario.exposed_seconds
        return sorted(own.values())[: self._spec.failure.quorum][-1]

    def _cycle_seconds(self, pace: float) -> float:
        method = self._spec.method
        return max(method.period * pace, method.fragments * self._scenario.round_seconds)

    def _advance(self, until: float, goal: float) -> bool:
        """False if the goal in tokens is reached first."""
        method, seconds, own = self._spec.method, until - self._now, self._step_seconds()
        if len(own) < (self._spec.failure.quorum if method.has_syncer else 1):
            self._now = until
            return True
        pace, tokens, chips = self._pace(own), 0.0, 0.0
        for seat, spell in self._running.items():
            unit, step = self._seats[seat], pace if method.blocking else own[seat]
            tokens += unit.step_tokens * spell.share / step
            # A data-parallel step includes its all-reduce, however long that takes.
            chips += unit.chips * spell.share * (own[seat] / step if method.has_syncer else 1)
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

    def _begin(self, seat: int, spell: Spell) -> None:
        self._running[seat] = spell
        self._since[seat] = self._now if spell.follows_pause else self._since[seat]
        heapq.heappush(self._changes, (spell.end, seat, None))

    def _end(self, seat: int) -> None:
        spell, scenario = next(self._spells[seat]), self._scenario
        if not spell.follows_pause:
            self._begin(seat, spell)
            return
        self._interruptions += 1
        ready = spell.start
        if scenario.restarts:
            self._lose_work(seat)
            self._copies += self._spec.method.has_syncer
            ready += (copy := self._seats[seat].copy_seconds)
            while ready >= spell.end:
                spell = next(self._spells[seat])
                ready = spell.start + copy if spell.follows_pause else ready
            promoted = self._now + self._spec.failure.heartbeat_seconds
            if self._standbys and self._standbys[0] <= self._now and promoted < ready:
                heapq.heapreplace(self._standbys, ready)
                ready = promoted
        del self._running[seat]
        heapq.heappush(self._changes, (ready, seat, spell._replace(follows_pause=True)))

    def _lose_work(self, seat: int) -> None:
        """Since each fragment's last round, or since the last checkpoint: on average, half of the time between two."""
        spec, unit, share = self._spec, self._seats[seat], self._running[seat].share
        pace, worked = self._pace(self._step_seconds()), self._now - self._since[seat]
        if spec.method.has_syncer:
            period = self._cycle_seconds(pace)
        else:  # the slices that an elastic run keeps hold all of its state
            period = pace if spec.simulate.elastic else max(pace, spec.checkpoint.every_seconds)
        lost = period / 2 if worked >= period else worked * (1 - worked / period / 2)
        self._kept -= unit.chips * share * lost
        if not spec.method.has_syncer:
            self._tokens -= unit.step_tokens * share * lost / pace
        elif spec.method.blocking:  # the others wait until it is given up
            waiting = sum(
                self._seats[other].chips * each.share for other, each in self._running.items() if other != seat
            )
            self._kept -= waiting * min(spec.failure.heartbeat_seconds, self._scenario.restart_seconds)
