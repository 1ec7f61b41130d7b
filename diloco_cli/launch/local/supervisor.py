"""Runs a spec on this machine. The syncer controls the run; this only keeps its processes alive."""

import contextlib
import functools
import math
import signal
import time

from diloco_cli.errors import StorageError
from diloco_cli.launch.chaos.injector import Chaos
from diloco_cli.launch.local.restart_policy import POLL_SECONDS, Crew, Slot
from diloco_cli.launch.local.syncer_processes import Holders, is_held
from diloco_cli.protocol.actions import Stop
from diloco_cli.report.display import Display
from diloco_cli.report.sentences import conclusion
from diloco_cli.report.tracking import track_end
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.events import EventWriter
from diloco_cli.store.leader_lease import Claims
from diloco_cli.store.summary import conclude
from diloco_cli.worker.processes import SYNCER, Child
from diloco_cli.worker.signals import catching_stops


def record_launch(spec: RunSpec, events: EventWriter) -> None:
    names = [island.name for island in spec.islands]
    events.record("launched", islands=names, seats=spec.seats, devices=spec.devices_in_seats)


def supervise(run: RunDirectory, spec: RunSpec, introduction: list[str]) -> int:
    """Shows the run until it ends, and returns the exit code."""
    with catching_stops() as signals, Display(run, spec) as display, EventWriter(run.events, "supervisor") as events:
        for line in introduction:
            display.say(line)
        record_launch(spec, events)
        tend = SyncerTender if spec.method.has_syncer else Tender
        with Crew(run, spec, events) as crew, tend(run, spec, crew, display, events) as tender:
            verdict = tender.see_through(signals)
        display.refresh()
        if not display.progress.end:
            events.record("run_end", state=verdict.state, reason=verdict.reason)
            # Not read back, since a full disk may be the reason.
            display.progress.add({"event": "run_end", "state": verdict.state, "reason": verdict.reason})
            if len(signals) < 2:
                track_end(run, spec)
        summary = display.progress.summary()
        try:
            conclude(run, display.progress)
        except StorageError as error:
            display.say(f"No summary: {error}.")
    display.say(conclusion(summary))
    return 128 + signals[0] if summary["state"] == "stopped" and signals else int(summary["state"] == "failed")


_PROBE_SECONDS = 2
_MAX_FAILED_PROBES = 3

Exits = list[tuple[Slot, Child]]


class Tender(contextlib.AbstractContextManager["Tender"]):
    """Of islands alone, which is all that `method=data_parallel` has."""

    def __init__(self, run: RunDirectory, spec: RunSpec, crew: Crew, display: Display, events: EventWriter) -> None:
        self._run, self._failure, self._crew, self._display = run, spec.failure, crew, display
        self._quorum = min(spec.failure.quorum, spec.seats)
        self._chaos = Chaos(spec, display.progress, crew, self._pid_of, self._syncer_address, events)
        self._islands = [
            crew.add(
                island.name,
                functools.partial(crew.spawner.island, island, dial=self._chaos.detour(island.name)),
                island.shape.hosts,
            )
            for island in spec.islands
        ]
        self._verdict: Stop | None = None
        self._give_up = math.inf
        self._next_probe, self._failed_probes = 0.0, 0

    def __exit__(self, *_: object) -> None:
        self._chaos.close()

    def see_through(self, signals: list[signal.Signals]) -> Stop:
        """Returns why the run ended, for when no syncer has said so."""
        while time.monotonic() < self._give_up and len(signals) < 2:
            exits = list(self._crew.exits())
            self._look_around()
            if signals and not self._verdict:
                self._display.say("Saving and stopping. A second signal ends the run at once.")
                self._end(Stop("stopped", f"got {signals[0].name}"))
            if not (self._verdict or self._display.progress.end):
                self._tend(exits)
            elif not self._see_out(exits):
                break
            time.sleep(POLL_SECONDS)
        return self._verdict or Stop("stopped", "it was ended at once")

    def _look_around(self) -> None:
        self._display.refresh()

    def _tend(self, exits: Exits) -> None:
        progress = self._display.progress
        for slot in self._islands:
            self._crew.watch_island(slot, progress.islands[slot.name])
        for slot, child in exits:
            if child.process.returncode:
                self._crew.plan_restart(slot, child, wanted=self._failure.on_fault == "continue")
                self._island_exited(slot, child)
        try:
            self._probe_disk()
            if not self._verdict:
                self._crew.start_due()
                self._chaos.tick(progress)
        except StorageError as error:
            self._end(Stop("failed", str(error)))

    def _see_out(self, exits: Exits) -> bool:
        """Whether there is anything left to wait for, now that the run is ending."""
        return self._holds_work

    @property
    def _holds_work(self) -> bool:
        return any(slot.children and slot.is_working for slot in self._islands)

    def _island_exited(self, slot: Slot, child: Child) -> None:
        left = sum(not each.is_vacant for each in self._islands)
        left += sum(island.extra and island.is_seated for island in self._display.progress.islands.values())
        if self._failure.on_fault == "stop":
            self._end(Stop("failed", f"{child.name} {child.outcome}, and failure.on_fault is stop"))
        elif slot.fate and not slot.has_worked:
            self._end(Stop("failed", slot.fate))
        elif left < self._quorum:
            self._end(Stop("failed", f"no quorum is left: {slot.fate}"))

    def _pid_of(self, name: str, host: int) -> int | None:
        child = self._crew.slots[name].children.get(host)
        return child.process.pid if child else None

    def _syncer_address(self) -> str:
        return ""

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


class SyncerTender(Tender):
    """Of the syncer too, whether it is a child or was promoted by an island."""

    def __init__(self, run: RunDirectory, spec: RunSpec, crew: Crew, display: Display, events: EventWriter) -> None:
        self._holders = Holders(Claims(run.claims))
        self._syncer = crew.add(SYNCER, lambda _host: crew.spawner.syncer())
        super().__init__(run, spec, crew, display, events)

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._holders.kill()

    def _look_around(self) -> None:
        super()._look_around()
        if self._holders.follow():
            for slot in self._islands:
                if slot.is_vacant and not slot.fate:
                    slot.start_at = 0  # it was sent home by a syncer that died before it could end the run
        claim = self._holders.claim
        if claim.pid in self._syncer.pids and claim.epoch == self._display.progress.begun_in_epoch:
            self._syncer.has_worked = self._syncer.is_working = True
        if not any(pid in self._holders for pid in self._syncer.pids):
            self._crew.end_if_silent(self._syncer, self._syncer.started, self._failure.startup_seconds)
        self._holders.kill(lambda claim: self._crew.is_stuck(SYNCER, claim.renewed, self._failure.heartbeat_seconds))

    def _tend(self, exits: Exits) -> None:
        self._note_syncer(exits)
        is_deserted = not self._holders.claim.is_live and not any(slot.children for slot in self._islands)
        if self._syncer.is_vacant and is_deserted:
            self._syncer.start_at = 0  # no island is left to promote one
        if self._failure.syncer == "promote" and self._holders.crashes > self._failure.max_restarts:
            self._end(Stop("failed", f"syncers kept failing, with failure.max_restarts={self._failure.max_restarts}"))
        super()._tend([(slot, child) for slot, child in exits if slot is not self._syncer])

    def _see_out(self, exits: Exits) -> bool:
        """A syncer that is saving, or one that could save what islands hold."""
        if self._holders.claim.pid in self._syncer.pids or is_held(self._holders.claim):
            return True
        if self._display.progress.end or not self._holds_work or not self._verdict or self._verdict.state == "failed":
            return False
        self._note_syncer(exits)
        self._crew.start_due(self._syncer)
        return self._failure.syncer != "stop" and not self._syncer.fate

    def _note_syncer(self, exits: Exits) -> None:
        child = next((child for slot, child in exits if slot is self._syncer), None)
        if child is None or (self._holders.claim.pid != child.process.pid and is_held(self._holders.claim)):
            return  # it is running, or a promoted syncer has the run
        policy = self._failure.syncer
        # Islands can only promote a successor to a syncer that they have known.
        is_ours = policy == "restart" or (policy == "promote" and not self._syncer.has_worked)
        self._crew.plan_restart(self._syncer, child, wanted=is_ours)
        if self._syncer.fate or policy == "stop":
            reason = self._syncer.fate or f"the syncer {child.outcome}, and failure.syncer is stop"
            self._end(Stop("failed", reason))

    def _pid_of(self, name: str, host: int) -> int | None:
        return self._holders.current_pid if name == SYNCER else super()._pid_of(name, host)

    def _syncer_address(self) -> str:
        return self._holders.claim.address
