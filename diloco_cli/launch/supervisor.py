"""Runs a spec on this machine. The syncer controls the run; this only keeps its processes alive."""

import contextlib
import functools
import math
import signal
import time

from diloco_cli.errors import StorageError
from diloco_cli.launch.chaos import Chaos
from diloco_cli.launch.children import SYNCER, Child
from diloco_cli.launch.crew import Crew, Slot
from diloco_cli.launch.holders import Holders, is_held
from diloco_cli.launch.signals import catching_stops
from diloco_cli.report.display import Display
from diloco_cli.report.sentences import conclusion
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.claims import Claims
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.events import EventWriter
from diloco_cli.sync.effects import Stop

POLL_SECONDS = 0.1
_PROBE_SECONDS = 2
_MAX_FAILED_PROBES = 3


def supervise(run: RunDirectory, spec: RunSpec, introduction: list[str]) -> int:
    """Shows the run until it ends, and returns the exit code."""
    with catching_stops() as signals, Display(run, spec) as display, EventWriter(run.events, "supervisor") as events:
        for line in introduction:
            display.say(line)
        names, seats = [island.name for island in spec.islands], spec.topology.count
        events.record("launched", islands=names, seats=seats, devices=seats * spec.island_devices)
        with Crew(run, spec, events) as crew, _Supervisor(run, spec, crew, display, events) as supervisor:
            verdict = supervisor.see_through(signals)
        display.refresh()
        if not display.progress.end:
            events.record("run_end", state=verdict.state, reason=verdict.reason)
            # Not read back, since a full disk may be the reason.
            display.progress.add({"event": "run_end", "state": verdict.state, "reason": verdict.reason})
        summary = display.progress.summary()
        try:
            run.write_summary(summary)
        except StorageError as error:
            display.say(f"No summary: {error}.")
    display.say(conclusion(summary))
    return 128 + signals[0] if summary["state"] == "stopped" and signals else int(summary["state"] == "failed")


class _Supervisor(contextlib.AbstractContextManager["_Supervisor"]):
    def __init__(self, run: RunDirectory, spec: RunSpec, crew: Crew, display: Display, events: EventWriter) -> None:
        self._run, self._failure, self._crew, self._display = run, spec.failure, crew, display
        self._holders = Holders(Claims(run.claims))
        self._chaos = Chaos(spec, display.progress.struck, self._pid_of, lambda: self._holders.claim.address, events)
        self._syncer = crew.add(SYNCER, crew.spawner.syncer)
        self._islands = [
            crew.add(island.name, functools.partial(crew.spawner.island, island, self._chaos.detour(island.name)))
            for island in spec.islands
        ]
        self._verdict: Stop | None = None
        self._give_up = math.inf
        self._next_probe, self._failed_probes = 0.0, 0

    def __exit__(self, *_: object) -> None:
        self._chaos.close()
        self._holders.kill()

    def see_through(self, signals: list[signal.Signals]) -> Stop:
        """Returns why the run ended, for when no syncer has said so."""
        while time.monotonic() < self._give_up and len(signals) < 2:
            exits = list(self._crew.exits())
            self._display.refresh()
            self._follow_claim()
            if signals and not self._verdict:
                self._display.say("Saving and stopping. A second signal ends the run at once.")
                self._end(Stop("stopped", f"got {signals[0].name}"))
            if not (self._verdict or self._display.progress.end):
                self._tend(exits)
            elif not self._see_out(exits):
                break
            self._watch_syncers()
            time.sleep(POLL_SECONDS)
        return self._verdict or Stop("stopped", "it was ended at once")

    def _tend(self, exits: list[tuple[Slot, Child]]) -> None:
        progress = self._display.progress
        for slot, child in exits:
            if slot is self._syncer:
                self._syncer_exited(child)
            elif child.process.returncode:
                self._crew.plan_restart(slot, child, wanted=self._failure.on_fault == "continue")
                self._island_exited(slot, child)
        for slot in self._islands:
            self._crew.watch_island(slot, progress.islands[slot.name])
        if self._syncer.is_vacant and not self._holders.claim.is_live and not any(slot.child for slot in self._islands):
            self._syncer.start_at = 0  # no island is left to promote one
        if self._failure.syncer == "promote" and self._holders.crashes > self._failure.max_restarts:
            self._end(Stop("failed", f"syncers kept failing, with failure.max_restarts={self._failure.max_restarts}"))
        try:
            self._probe_disk()
            if not self._verdict:
                self._crew.start_due()
                self._chaos.tick(progress)
        except StorageError as error:
            self._end(Stop("failed", str(error)))

    def _see_out(self, exits: list[tuple[Slot, Child]]) -> bool:
        """Whether there is a syncer to wait for: one that is saving, or one that could save what islands hold."""
        if self._syncer.pid == self._holders.claim.pid or is_held(self._holders.claim):
            return True
        has_unsaved_work = any(slot.child and slot.is_working for slot in self._islands)
        if self._display.progress.end or not has_unsaved_work or not self._verdict or self._verdict.state == "failed":
            return False
        for slot, child in exits:
            if slot is self._syncer:
                self._syncer_exited(child)
        self._crew.start_due(self._syncer)
        return self._failure.syncer != "stop" and not self._syncer.fate

    def _syncer_exited(self, child: Child) -> None:
        if self._holders.claim.pid != child.process.pid and is_held(self._holders.claim):
            return  # a promoted syncer has the run
        policy = self._failure.syncer
        # Islands can only promote a successor to a syncer that they have known.
        is_ours = policy == "restart" or (policy == "promote" and not self._syncer.has_worked)
        self._crew.plan_restart(self._syncer, child, wanted=is_ours)
        if self._syncer.fate or policy == "stop":
            reason = self._syncer.fate or f"the syncer {child.outcome}, and failure.syncer is stop"
            self._end(Stop("failed", reason))

    def _island_exited(self, slot: Slot, child: Child) -> None:
        left = sum(not each.is_vacant for each in self._islands)
        left += sum(island.extra and island.is_seated for island in self._display.progress.islands.values())
        if self._failure.on_fault == "stop":
            self._end(Stop("failed", f"{slot.name} {child.outcome}, and failure.on_fault is stop"))
        elif slot.fate and not slot.has_worked:
            self._end(Stop("failed", slot.fate))
        elif left < self._failure.quorum:
            self._end(Stop("failed", f"no quorum is left: {slot.fate}"))

    def _follow_claim(self) -> None:
        if self._holders.follow():
            for slot in self._islands:
                if slot.is_vacant and not slot.fate:
                    slot.start_at = 0  # it was sent home by a syncer that died before it could end the run
        claim = self._holders.claim
        if claim.pid == self._syncer.pid and claim.epoch == self._display.progress.begun_in_epoch:
            self._syncer.has_worked = self._syncer.is_working = True

    def _watch_syncers(self) -> None:
        if self._syncer.pid not in self._holders:
            self._crew.end_if_silent(self._syncer, self._syncer.started, self._failure.startup_seconds)
        self._holders.kill(lambda claim: self._crew.is_stuck(SYNCER, claim.renewed, self._failure.heartbeat_seconds))

    def _pid_of(self, name: str) -> int | None:
        return self._holders.current_pid if name == SYNCER else self._crew.slots[name].pid

    def _probe_disk(self) -> None:
        """On a full disk no child can say what is wrong, not even in its log."""
        if time.monotonic() < self._next_probe:
            return
        self._next_probe = time.monotonic() + _PROBE_SECONDS
        try:
            self._run.check_writable()
            self._failed_probes = 0
        except StorageError:
            self._failed_probes += 1
            if self._failed_probes >= _MAX_FAILED_PROBES:
                raise

    def _end(self, stop: Stop) -> None:
        if self._verdict:
            return
        self._verdict = stop
        self._chaos.calm()
        self._give_up = time.monotonic() + self._failure.outage_seconds
        try:
            self._run.request_stop(stop)
        except StorageError:
            self._give_up = 0
