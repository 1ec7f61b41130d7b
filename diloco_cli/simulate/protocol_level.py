"""The full simulation: every step and message of the real protocol, under incidents and chaos."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

from diloco_cli.protocol.actions import End
from diloco_cli.simulate.event_queue import Agenda
from diloco_cli.simulate.incidents import Spell, spells
from diloco_cli.simulate.network import Network
from diloco_cli.simulate.scenario import Outcome, Scenario, Unit
from diloco_cli.simulate.virtual_island import Surroundings, VirtualIsland
from diloco_cli.simulate.virtual_syncer import Note, VirtualSyncer
from diloco_cli.spec.faults import Schedule, Strike
from diloco_cli.store.progress import Progress


class Protocol:
    """Goodput is reckoned from its events just as a real run's is, unless pauses keep everything."""

    def __init__(self, scenario: Scenario, tape: Note = lambda _event, _fields: None) -> None:
        self._scenario, self._spec, self._budget = scenario, scenario.spec, scenario.spec.budget
        if scenario.horizon:
            endless = scenario.spec.with_values("train", tokens=2**62, steps=None)
            scenario = dataclasses.replace(scenario, spec=endless)
        self._agenda, self._progress, self._schedule = Agenda(), Progress(self._spec), Schedule(self._spec)
        self._network = Network(scenario, self._agenda)
        self._syncer = VirtualSyncer(scenario, self._agenda, self._network, self._record, tape)
        parts = self._agenda, self._network, self._syncer, itertools.count(1)
        self._around = Surroundings(scenario, *parts, self._stepped, self._dismissed)
        self._islands: dict[str, VirtualIsland] = {}
        self._spells: dict[str, Spell] = {}  # of the hardware that is up
        self._began = self._covered_until = math.inf
        self._up = self._stepping = 0.0
        self._interruptions = 0

    def run(self) -> Outcome:
        scenario, agenda, syncer, progress = self._scenario, self._agenda, self._syncer, self._progress
        chips = sum(unit.chips for unit in scenario.seats)
        self._record("launched", {"islands": list(progress.islands), "seats": self._spec.seats, "devices": chips})
        syncer.start()
        for unit in scenario.units:
            self._islands[unit.island.name] = VirtualIsland(unit, 1.0, self._around)
        while not syncer.end and agenda.now < self._began + (scenario.horizon or math.inf):
            if agenda.next_time <= syncer.deadline:
                agenda.run_next()
            else:
                agenda.now = max(agenda.now, syncer.deadline)
                syncer.wake()

        failure = syncer.end.reason if syncer.end and syncer.end.state == "failed" else None
        seconds = max(agenda.now - self._began if scenario.horizon or failure else progress.training_seconds, 1e-9)
        kept = self._stepping / chips
        if scenario.restarts:
            kept = progress.goodput * progress.training_seconds + (0 if syncer.end else self._unmerged() / chips)
        return Outcome(
            goodput=min(1.0, kept / seconds),
            uptime=min(1.0, self._up / seconds),
            islands_per_round=progress.islands_per_round,
            bytes_up=self._network.carried["up"],
            bytes_down=self._network.carried["down"],
            interruptions=self._interruptions,
            seconds=seconds,
            seconds_to_finish=seconds * self._budget / progress.tokens if progress.tokens and not failure else None,
            failure=failure,
        )

    def _unmerged(self) -> float:
        """Chip-seconds that rounds beyond the horizon would keep."""
        alive = (each for each in self._islands.values() if each.is_alive)
        return sum(each.unit.chips * each.share * each.protocol.unmerged_seconds for each in alive)

    def _record(self, event: str, fields: dict[str, Any]) -> None:
        self._progress.add({"time": self._agenda.now, "event": event, **fields})
        if event == "training_began" and self._began == math.inf:
            self._began = self._covered_until = self._agenda.now
            for unit in self._scenario.units:
                timeline = spells(self._scenario, unit)
                self._begin(unit, next(timeline), timeline)

    def _stepped(self, island: VirtualIsland, seconds: float, tokens: int) -> None:
        now = self._agenda.now
        self._up += now - max(self._covered_until, now - seconds)
        self._covered_until = now
        self._stepping += seconds * island.unit.chips * island.share
        fields = {"island": island.unit.island.name, "step": island.protocol.step + 1, "tokens": tokens}
        self._record("step", fields | {"seconds": seconds})
        for strike in self._schedule.due(self._progress.moment):
            self._agenda.after(0, self._strike, strike)

    # Hardware

    def _begin(self, unit: Unit, spell: Spell, timeline: Iterator[Spell]) -> None:
        name = unit.island.name
        self._spells[name] = spell
        self._revive(unit)
        island = self._islands[name]
        island.share, island.slowdown, island.is_paused = spell.share, spell.slowdown, False
        island.boundary()
        if spell.end < math.inf:
            self._agenda.at(self._began + spell.end, self._end, unit, timeline)

    def _end(self, unit: Unit, timeline: Iterator[Spell]) -> None:
        spell, island = next(timeline), self._islands[unit.island.name]
        if spell.follows_pause:
            self._interruptions += 1
            del self._spells[unit.island.name]
            island.pause(self._began + spell.start - self._agenda.now)
            if self._scenario.restarts:
                island.kill(is_noticed=False)
        self._agenda.at(self._began + spell.start, self._begin, unit, spell, timeline)

    def _revive(self, unit: Unit) -> None:
        name = unit.island.name
        if not self._islands[name].is_alive and (spell := self._spells.get(name)):
            self._islands[name] = VirtualIsland(unit, spell.share, self._around)
            self._islands[name].slowdown = spell.slowdown

    def _dismissed(self, island: VirtualIsland, absent_seconds: float = 0.0) -> None:
        """A straggler's replacement gets healthy hardware."""
        if island.is_alive:
            self._interruptions += not self._syncer.end
            island.kill(is_noticed=True)
            if spell := self._spells.get(name := island.unit.island.name):
                self._spells[name] = spell._replace(slowdown=1.0)
            self._agenda.after(absent_seconds + self._scenario.restart_seconds, self._revive, island.unit)

    # Chaos

    def _strike(self, strike: Strike) -> None:
        until, syncer = self._agenda.now + strike.seconds, self._syncer
        island, slowdown = self._islands.get(strike.target), strike.slowdown(self._spec.chaos)
        match strike.kind:
            case "cut" | "mute" | "slow_link":
                for each in [island] if island else self._islands.values():
                    self._strike_link(each, strike, until)
            case "kill" | "preempt" | "lose_host" if island:
                self._dismissed(island, strike.seconds if strike.kind == "lose_host" else 0)
            case "kill" | "preempt" if self._spec.failure.syncer == "stop":
                syncer.end = End("failed", "the syncer was lost, and failure.syncer is stop")
            case "kill" | "preempt" if syncer.is_up:
                self._interruptions += 1
                syncer.kill()
                lapse = self._spec.failure.claim_seconds if strike.kind == "kill" else 0
                self._agenda.after(max(lapse, self._scenario.restart_seconds), syncer.start)
            case "freeze":
                (island or syncer).frozen_until = until
            case "slow" | "slow_compute" | "slow_input" if island:
                island.chaos_slowdown, island.slow_until = slowdown, until

    def _strike_link(self, island: VirtualIsland, strike: Strike, until: float) -> None:
        weather = self._network.weather[island.unit.island.name]
        if strike.kind == "cut":
            weather.cut_until = until
            self._syncer.sever(island.connection)
        elif strike.kind == "mute":
            weather.mute_until = until
        else:
            weather.delay = (strike.slowdown(self._spec.chaos) - 1) * island.unit.step_seconds / 2
            weather.slow_until = until
