"""The full simulation: every step and message of the real protocol, under incidents and chaos."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from diloco_cli.protocol.actions import End
from diloco_cli.simulate.event_queue import EventQueue
from diloco_cli.simulate.incidents import Uptime, uptimes
from diloco_cli.simulate.island import Environment, SimulatedIsland
from diloco_cli.simulate.network import Direction, SimulatedNetwork
from diloco_cli.simulate.scenario import IslandHardware, Outcome, Scenario
from diloco_cli.simulate.syncer import Note, SimulatedSyncer
from diloco_cli.spec.faults import Injection, Schedule
from diloco_cli.spec.topology import SYNCER
from diloco_cli.store.history.progress import Progress


class ProtocolSimulation:
    """Goodput is reckoned from its events just as a real run's is, unless pauses keep everything."""

    def __init__(
        self, scenario: Scenario, tape: Note = lambda _event, _fields: None, so_far: Progress | None = None
    ) -> None:
        """With `so_far`, it goes on with a run."""
        self._scenario = scenario
        self._spec = scenario.spec
        self._budget = scenario.spec.budget
        if scenario.horizon:
            endless = scenario.spec.with_values("train", tokens=2**62, steps=None, epochs=None)
            scenario = dataclasses.replace(scenario, spec=endless)
        self._queue = EventQueue()
        self._progress = so_far or Progress.of(self._spec)
        self._schedule = Schedule(self._spec, self._progress.injected, self._progress.training_seconds)
        self._network = SimulatedNetwork(scenario, self._queue)
        self._syncer = self._new_syncer(scenario, self._queue, self._network, self._record, tape)
        parts = self._queue, self._network, self._syncer, itertools.count(1)
        self._environment = Environment(scenario, *parts, self._stepped, self._dismissed)
        self._islands: dict[str, SimulatedIsland] = {}
        self._uptimes: dict[str, Uptime] = {}  # of the hardware that is up
        self._began = self._covered_until = math.inf
        self._up = self._stepping = 0.0
        self._interruptions = 0

    def run(self) -> Outcome:
        scenario = self._scenario
        queue = self._queue
        syncer = self._syncer
        progress = self._progress
        chips = sum(hardware.chips for hardware in scenario.active)
        names = [hardware.island.name for hardware in scenario.units]
        self._record("launched", {"islands": names, "seats": self._spec.active_slots, "devices": chips})
        syncer.start()
        for hardware in scenario.units:
            self._start(hardware, share=1.0)
        while not syncer.end and queue.now < self._began + (scenario.horizon or math.inf):
            self._turn()

        failure = syncer.end.reason if syncer.end and syncer.end.state == "failed" else None
        seconds = max(queue.now - self._began if scenario.horizon or failure else progress.training_seconds, 1e-9)
        kept = self._stepping / chips
        if scenario.restarts:
            kept = progress.goodput * progress.training_seconds + (0 if syncer.end else self._unmerged() / chips)
        carried = sum(self._network.carried.values(), Counter[Direction]())
        return Outcome(
            goodput=min(1.0, kept / seconds),
            uptime=min(1.0, self._up / seconds),
            islands_per_round=progress.islands_per_round,
            bytes_up=carried["up"],
            bytes_down=carried["down"],
            interruptions=self._interruptions,
            seconds=seconds,
            seconds_to_finish=seconds * self._budget / progress.tokens if progress.tokens and not failure else None,
            failure=failure,
            kept_share=progress.kept_share,
        )

    def _turn(self) -> None:
        if self._queue.next_time <= self._syncer.deadline:
            self._queue.run_next()
        else:
            self._queue.now = max(self._queue.now, self._syncer.deadline)
            self._syncer.wake()

    def _new_syncer(self, *parts: Any) -> SimulatedSyncer:
        return SimulatedSyncer(*parts)

    def _new_island(self, *parts: Any) -> SimulatedIsland:
        return SimulatedIsland(*parts)

    def _start(self, hardware: IslandHardware, share: float, is_in_place: bool = False) -> None:
        predecessor = self._islands[hardware.island.name] if is_in_place else None
        self._islands[name := hardware.island.name] = self._new_island(hardware, share, self._environment, predecessor)
        self._record("island_started", {"island": name, "pids": []})

    def _unmerged(self) -> float:
        """Chip-seconds that rounds beyond the horizon would keep."""
        alive = (each for each in self._islands.values() if each.is_alive)
        return sum(each.hardware.chips * each.share * each.protocol.unmerged_seconds for each in alive)

    def _record(self, event: str, fields: dict[str, Any]) -> None:
        self._progress.add({"time": self._queue.now, "event": event, **fields})
        if event == "training_began" and self._began == math.inf:
            self._began = self._covered_until = self._queue.now
            for hardware in self._scenario.units:
                timeline = uptimes(self._scenario, hardware)
                self._begin(hardware, next(timeline), timeline)

    def _stepped(self, island: SimulatedIsland, seconds: float, fields: dict[str, Any]) -> None:
        now = self._queue.now
        self._up += now - max(self._covered_until, now - seconds)
        self._covered_until = now
        self._stepping += seconds * island.hardware.chips * island.share
        place = {"island": island.hardware.island.name, "step": island.protocol.step + 1}
        self._record("step", place | fields | {"seconds": seconds})
        for injection in self._schedule.due(self._progress.position):
            self._queue.after(0, self._inject, injection)

    # Hardware

    def _begin(self, hardware: IslandHardware, uptime: Uptime, timeline: Iterator[Uptime]) -> None:
        name = hardware.island.name
        self._uptimes[name] = uptime
        self._revive(hardware, uptime.is_in_place)
        island = self._islands[name]
        island.share = uptime.share
        island.slowdown = uptime.slowdown
        island.is_paused = False
        island.boundary()
        if uptime.end < math.inf:
            self._queue.at(self._began + uptime.end, self._end, hardware, timeline)

    def _end(self, hardware: IslandHardware, timeline: Iterator[Uptime]) -> None:
        uptime = next(timeline)
        island = self._islands[hardware.island.name]
        if uptime.follows_pause:
            self._interruptions += 1
            del self._uptimes[hardware.island.name]
            island.pause(self._began + uptime.start - self._queue.now)
            if self._scenario.restarts:
                island.kill(is_noticed=uptime.is_in_place)
        self._queue.at(self._began + uptime.start, self._begin, hardware, uptime, timeline)

    def _revive(self, hardware: IslandHardware, is_in_place: bool) -> None:
        name = hardware.island.name
        if not self._islands[name].is_alive and (uptime := self._uptimes.get(name)):
            self._start(hardware, uptime.share, is_in_place)
            self._islands[name].slowdown = uptime.slowdown

    def _dismissed(self, island: SimulatedIsland, absent_seconds: float = 0.0, is_in_place: bool = False) -> None:
        """A straggler's replacement gets healthy hardware."""
        if island.is_alive:
            self._interruptions += not self._syncer.end
            island.kill(is_noticed=True)
            name = island.hardware.island.name
            uptime = self._uptimes.get(name)
            if uptime:
                self._uptimes[name] = uptime._replace(slowdown=1.0)
            restart = self._scenario.restart_in_place_seconds if is_in_place else self._scenario.restart_seconds
            self._queue.after(absent_seconds + restart, self._revive, island.hardware, is_in_place)

    # Chaos

    def _inject(self, injection: Injection) -> None:
        """A fault of a shard is taken for one of the whole syncer."""
        until = self._queue.now + injection.seconds
        syncer = self._syncer
        island = self._islands.get(injection.target)
        slowdown = injection.slowdown(self._spec.chaos)
        self._record("chaos", injection.for_the_record(self._spec))
        match injection.kind:
            case "cut" | "mute" | "slow_link":
                for each in [island] if island else self._islands.values():
                    self._inject_into_link(each, injection, until)
            case "kill" | "preempt" | "lose_host" if island:
                self._dismissed(
                    island, injection.seconds if injection.kind == "lose_host" else 0, injection.kind == "kill"
                )
            case "kill" | "preempt" if self._spec.failure.syncer == "stop":
                syncer.end = End("failed", "the syncer was lost, and failure.syncer is stop")
            case "kill" | "preempt" if syncer.is_up:
                self._interruptions += 1
                syncer.kill()
                lapse = (
                    self._spec.failure.claim_seconds if (injection.kind, injection.target) == ("kill", SYNCER) else 0
                )
                self._queue.after(max(lapse, self._scenario.restart_seconds), syncer.start)
            case "freeze":
                (island or syncer).frozen_until = until
            case "slow" | "slow_compute" | "slow_input" if island:
                island.chaos_slowdown = slowdown
                island.slow_until = until
            case _ if island and injection.corruption:
                island.corruption = injection.corruption
                island.corrupt_until = until

    def _inject_into_link(self, island: SimulatedIsland, injection: Injection, until: float) -> None:
        link_faults = self._network.link_faults[island.hardware.island.name]
        if injection.kind == "cut":
            link_faults.cut_until = until
            self._syncer.sever(island.connection)
        elif injection.kind == "mute":
            link_faults.mute_until = until
        else:
            link_faults.delay = (injection.slowdown(self._spec.chaos) - 1) * island.hardware.step_seconds / 2
            link_faults.slow_until = until
