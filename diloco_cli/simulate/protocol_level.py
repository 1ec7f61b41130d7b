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
    """Runs simulated islands and a simulated syncer, and subjects them to incidents and chaos.

    Goodput is reckoned from its events just as a real run's is. With `simulate.recovery=pause`, no work is ever lost,
    so all the time spent in steps counts.
    """

    def __init__(
        self, scenario: Scenario, tape: Note = lambda _event, _fields: None, so_far: Progress | None = None
    ) -> None:
        """`tape` gets the entries of the run's tape. With `so_far`, the simulation continues a run that has begun."""
        self._scenario = scenario
        self._spec = scenario.spec
        self._budget = scenario.spec.budget
        if scenario.horizon:  # the run must not finish before it
            endless = scenario.spec.with_values("train", tokens=2**62, steps=None, epochs=None)
            scenario = dataclasses.replace(scenario, spec=endless)
        self._queue = EventQueue()
        self._progress = so_far or Progress.of(self._spec)
        self._schedule = Schedule(self._spec, self._progress.injected, self._progress.training_seconds)
        self._network = SimulatedNetwork(scenario, self._queue)
        self._syncer = self._new_syncer(scenario, tape)
        self._environment = Environment(
            scenario,
            self._queue,
            self._network,
            self._syncer,
            numbers=itertools.count(1),
            stepped=self._stepped,
            dismissed=self._dismissed,
        )
        self._islands: dict[str, SimulatedIsland] = {}  # by name: the latest incarnation
        self._uptimes: dict[str, Uptime] = {}  # by name, for the hardware that is up

        self._began = math.inf  # when training began; the times of uptimes count from then
        self._up_seconds = 0.0  # in which some island was stepping
        self._covered_until = math.inf  # the time up to which `_up_seconds` has been counted
        self._stepping_chip_seconds = 0.0
        self._interruptions = 0

    def run(self) -> Outcome:
        """Simulates until the run ends or the horizon is reached, and returns the totals."""
        scenario = self._scenario
        chips = sum(hardware.chips for hardware in scenario.active)
        names = [hardware.island.name for hardware in scenario.units]
        self._record("launched", {"islands": names, "seats": self._spec.active_slots, "devices": chips})
        self._syncer.start()
        for hardware in scenario.units:
            self._start(hardware, share=1.0)

        horizon = scenario.horizon or math.inf
        while not self._syncer.end and self._queue.now < self._began + horizon:
            self._turn()
        return self._outcome(chips)

    def _outcome(self, chips: float) -> Outcome:
        progress = self._progress
        end = self._syncer.end
        failure = end.reason if end and end.state == "failed" else None
        is_cut_short = self._scenario.horizon or failure
        seconds = self._queue.now - self._began if is_cut_short else progress.training_seconds
        seconds = max(seconds, 1e-9)  # it is a divisor below

        kept_seconds = self._stepping_chip_seconds / chips
        if self._scenario.restarts:
            kept_seconds = progress.goodput * progress.training_seconds
            if not end:
                kept_seconds += self._unmerged_chip_seconds() / chips

        carried = sum(self._network.carried.values(), Counter[Direction]())
        return Outcome(
            goodput=min(1.0, kept_seconds / seconds),
            uptime=min(1.0, self._up_seconds / seconds),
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
        """Moves on to the next call in the queue, or to the syncer's deadline if that comes first."""
        if self._queue.next_time <= self._syncer.deadline:
            self._queue.run_next()
        else:
            self._queue.now = max(self._queue.now, self._syncer.deadline)
            self._syncer.wake()

    def _new_syncer(self, scenario: Scenario, tape: Note) -> SimulatedSyncer:
        return SimulatedSyncer(scenario, self._queue, self._network, self._record, tape)

    def _new_island(
        self, hardware: IslandHardware, share: float, predecessor: SimulatedIsland | None
    ) -> SimulatedIsland:
        return SimulatedIsland(hardware, share, self._environment, predecessor)

    def _start(self, hardware: IslandHardware, share: float, is_in_place: bool = False) -> None:
        """Starts a new incarnation of an island. One that starts in place finds the anchors of the last one."""
        name = hardware.island.name
        predecessor = self._islands[name] if is_in_place else None
        self._islands[name] = self._new_island(hardware, share, predecessor)
        self._record("island_started", {"island": name, "pids": []})

    def _unmerged_chip_seconds(self) -> float:
        """Returns the work that living islands still hold, which rounds beyond the horizon would keep."""
        alive = (island for island in self._islands.values() if island.is_alive)
        return sum(island.hardware.chips * island.share * island.protocol.unmerged_seconds for island in alive)

    def _record(self, event: str, fields: dict[str, Any]) -> None:
        """Adds an event to the run's progress. The first beginning of training also sets the incidents going."""
        self._progress.add({"time": self._queue.now, "event": event, **fields})
        if event == "training_began" and self._began == math.inf:
            self._began = self._queue.now
            self._covered_until = self._queue.now
            for hardware in self._scenario.units:
                timeline = uptimes(self._scenario, hardware)
                self._begin_uptime(hardware, next(timeline), timeline)

    def _stepped(self, island: SimulatedIsland, seconds: float, fields: dict[str, Any]) -> None:
        """Counts and records a step that has just ended, and injects the faults that have become due."""
        now = self._queue.now
        self._up_seconds += now - max(self._covered_until, now - seconds)
        self._covered_until = now
        self._stepping_chip_seconds += seconds * island.hardware.chips * island.share
        name = island.hardware.island.name
        self._record("step", {"island": name, "step": island.protocol.step + 1, **fields, "seconds": seconds})
        for injection in self._schedule.due(self._progress.position):
            self._queue.after(0, self._inject, injection)

    # Hardware

    def _begin_uptime(self, hardware: IslandHardware, uptime: Uptime, timeline: Iterator[Uptime]) -> None:
        """Lets the island train, restarting it if it has died. `timeline` has the uptimes that follow."""
        name = hardware.island.name
        self._uptimes[name] = uptime
        self._revive(hardware, uptime.is_in_place)
        island = self._islands[name]
        island.share = uptime.share
        island.slowdown = uptime.slowdown
        island.is_paused = False
        island.boundary()
        if uptime.end < math.inf:
            self._queue.at(self._began + uptime.end, self._end_uptime, hardware, timeline)

    def _end_uptime(self, hardware: IslandHardware, timeline: Iterator[Uptime]) -> None:
        """Schedules the next uptime. If a pause comes first, the island is held still or dies, as the scenario says."""
        uptime = next(timeline)
        island = self._islands[hardware.island.name]
        if uptime.follows_pause:
            self._interruptions += 1
            del self._uptimes[hardware.island.name]
            island.pause(self._began + uptime.start - self._queue.now)
            if self._scenario.restarts:
                island.kill(is_noticed=uptime.is_in_place)
        self._queue.at(self._began + uptime.start, self._begin_uptime, hardware, uptime, timeline)

    def _revive(self, hardware: IslandHardware, is_in_place: bool) -> None:
        """Starts the island again, if it is dead and its hardware is up."""
        name = hardware.island.name
        uptime = self._uptimes.get(name)
        if uptime and not self._islands[name].is_alive:
            self._start(hardware, uptime.share, is_in_place)
            self._islands[name].slowdown = uptime.slowdown

    def _dismissed(self, island: SimulatedIsland, absent_seconds: float = 0.0, is_in_place: bool = False) -> None:
        """Ends an island that the syncer has sent away or chaos has struck, and schedules its restart."""
        if not island.is_alive:
            return
        if not self._syncer.end:
            self._interruptions += 1
        island.kill(is_noticed=True)

        name = island.hardware.island.name
        uptime = self._uptimes.get(name)
        if uptime:  # a straggler's replacement gets healthy hardware
            self._uptimes[name] = uptime._replace(slowdown=1.0)
        restart_seconds = self._scenario.restart_in_place_seconds if is_in_place else self._scenario.restart_seconds
        self._queue.after(absent_seconds + restart_seconds, self._revive, island.hardware, is_in_place)

    # Chaos

    def _inject(self, injection: Injection) -> None:
        """Carries out one fault. A fault of a shard is taken for one of the whole syncer."""
        until = self._queue.now + injection.seconds
        syncer = self._syncer
        island = self._islands.get(injection.target)  # None if the target is the syncer or a shard
        slowdown = injection.slowdown(self._spec.chaos)
        self._record("chaos", injection.for_the_record(self._spec))
        match injection.kind:
            case "cut" | "mute" | "slow_link":
                victims = [island] if island else self._islands.values()
                for victim in victims:
                    self._inject_into_link(victim, injection, until)
            case "kill" | "preempt" | "lose_host" if island:
                absent_seconds = injection.seconds if injection.kind == "lose_host" else 0
                self._dismissed(island, absent_seconds, is_in_place=injection.kind == "kill")
            case "kill" | "preempt" if self._spec.failure.syncer == "stop":
                syncer.end = End("failed", "the syncer was lost, and failure.syncer is stop")
            case "kill" | "preempt" if syncer.is_up:
                self._interruptions += 1
                syncer.kill()
                # A syncer that is killed cannot give up its leader lease, so its successor waits for that to lapse.
                leaves_lease_held = injection.kind == "kill" and injection.target == SYNCER
                lapse_seconds = self._spec.failure.claim_seconds if leaves_lease_held else 0
                self._queue.after(max(lapse_seconds, self._scenario.restart_seconds), syncer.start)
            case "freeze":
                frozen = island or syncer
                frozen.frozen_until = until
            case "slow" | "slow_compute" | "slow_input" if island:
                island.chaos_slowdown = slowdown
                island.slow_until = until
            case _ if island and injection.corruption:
                island.corruption = injection.corruption
                island.corrupt_until = until

    def _inject_into_link(self, island: SimulatedIsland, injection: Injection, until: float) -> None:
        """Cuts, mutes or slows one island's link. A slow link's round trip grows by `slowdown - 1` steps."""
        link_faults = self._network.link_faults[island.hardware.island.name]
        if injection.kind == "cut":
            link_faults.cut_until = until
            self._syncer.sever(island.connection)
        elif injection.kind == "mute":
            link_faults.mute_until = until
        else:
            link_faults.delay = (injection.slowdown(self._spec.chaos) - 1) * island.hardware.step_seconds / 2
            link_faults.slow_until = until
