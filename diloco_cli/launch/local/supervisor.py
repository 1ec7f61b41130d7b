"""Runs a spec on this machine. The syncer controls the run; this only keeps its processes alive."""

import contextlib
import functools
import math
import signal
import time

from diloco_cli import clock
from diloco_cli.errors import DirectoryGone, StorageError
from diloco_cli.launch.chaos.injector import FaultInjector
from diloco_cli.launch.local.process_pool import POLL_SECONDS, ProcessPool, RoleProcesses
from diloco_cli.launch.local.syncer_processes import SyncerProcesses
from diloco_cli.launch.roster import record_launch
from diloco_cli.protocol.actions import Stop
from diloco_cli.report.display import Display
from diloco_cli.report.tracking import track_end
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import SYNCER
from diloco_cli.store.checkpointing.checkpoints import Checkpoints
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.history.events import EventWriter
from diloco_cli.store.history.summary import write_summary
from diloco_cli.store.leader_lease import LeaderLeases
from diloco_cli.worker.processes import Child
from diloco_cli.worker.signals import catching_stops

_PROBE_SECONDS = 2

Exits = list[tuple[RoleProcesses, Child]]


def supervise(run: RunDirectory, spec: RunSpec, introduction: list[str]) -> int:
    """Shows the run until it ends, and returns the exit code."""
    with catching_stops() as signals, Display(run, spec) as display, EventWriter(run.events, "supervisor") as events:
        for line in introduction:
            display.say(line)
        record_launch(spec, events)
        kind = SyncerSupervisor if spec.method.has_syncer else Supervisor
        try:
            with ProcessPool(run, spec, events) as pool, kind(run, spec, pool, display, events) as supervisor:
                stop = supervisor.run_to_end(signals)
        except DirectoryGone:
            _remove_unfinished_save(run)
            raise
        display.refresh()
        if not display.progress.end:
            events.record("run_end", state=stop.state, reason=stop.reason)
            # Not read back, since a full disk may be the reason.
            display.progress.add({"event": "run_end", "state": stop.state, "reason": stop.reason})
            if len(signals) < 2:
                track_end(run, spec)
        try:
            write_summary(run, spec, display.timeline)
        except StorageError as error:
            display.say(f"No summary: {error}.")
    return display.conclude(signals)


def _remove_unfinished_save(run: RunDirectory) -> None:
    """Orbax makes the folders again that are taken away while it saves. Nothing else can be in such a directory."""
    place = RunDirectory(str(run.path))
    if place.path.entries().keys() == {place.checkpoints.name} and Checkpoints(place.checkpoints).are_all_unpublished():
        place.path.remove()


class Supervisor(contextlib.AbstractContextManager["Supervisor"]):
    """Of islands alone, which is all that `method=data_parallel` has."""

    def __init__(
        self, run: RunDirectory, spec: RunSpec, pool: ProcessPool, display: Display, events: EventWriter
    ) -> None:
        self._run = run
        self._failure = spec.failure
        self._pool = pool
        self._display = display
        self._quorum = min(spec.failure.quorum, spec.active_slots)
        self._chaos = FaultInjector(spec, display.progress, pool, self._pid_of, self._syncer_address, events)
        self._islands = [pool.add_island(each, self._chaos.detour(each.name)) for each in spec.islands]
        self._stop: Stop | None = None
        self._give_up = math.inf
        self._next_probe = 0.0
        self._unwritable_since = math.inf

    def __exit__(self, *_: object) -> None:
        self._chaos.close()

    def run_to_end(self, signals: list[signal.Signals]) -> Stop:
        """Returns why the run ended, for when no syncer has said so."""
        while time.monotonic() < self._give_up and len(signals) < 2:
            exits = list(self._pool.exits())
            self._run.path.guard()
            self._probe_disk()
            self._refresh()
            if signals and not self._stop:
                self._display.say("Saving and stopping. A second signal ends the run at once.")
                self._end(Stop("stopped", f"got {signals[0].name}"))
            if not (self._stop or self._display.progress.end):
                self._keep_running(exits)
            elif not self._is_winding_down(exits):
                break
            time.sleep(POLL_SECONDS)
        return self._stop or Stop("stopped", "it was ended at once")

    def _refresh(self) -> None:
        self._display.refresh()

    def _keep_running(self, exits: Exits) -> None:
        progress = self._display.progress
        for role in self._islands:
            self._pool.watch_island(role, progress.islands[role.name])
        for role, child in exits:
            if child.process.returncode:
                self._pool.plan_restart(role, child, wanted=self._failure.on_fault == "continue")
                self._island_exited(role, child)
        try:
            if not (self._stop or self._unwritable_since < math.inf):
                self._pool.start_due()
                self._chaos.tick(progress)
        except StorageError as error:
            self._end(Stop("failed", str(error)))

    def _is_winding_down(self, exits: Exits) -> bool:
        """Whether there is anything left to wait for, now that the run is ending."""
        return self._holds_work

    @property
    def _holds_work(self) -> bool:
        return any(role.children and role.is_working for role in self._islands)

    def _island_exited(self, role: RoleProcesses, child: Child) -> None:
        left = sum(not each.is_vacant for each in self._islands)
        left += sum(island.extra and island.is_active for island in self._display.progress.islands.values())
        request = self._run.read_stop()
        if request and request.state == "failed":  # the island has found that nobody can go on
            self._end(request)
        elif self._failure.on_fault == "stop":
            self._end(Stop("failed", f"{child.name} {child.outcome}, and failure.on_fault is stop"))
        elif role.give_up_reason and not role.has_worked:
            self._end(Stop("failed", role.give_up_reason))
        elif left < self._quorum:
            self._end(Stop("failed", f"no quorum is left: {role.give_up_reason}"))

    def _pid_of(self, name: str, host: int) -> int | None:
        child = self._pool.roles[name].children.get(host)
        return child.process.pid if child else None

    def _syncer_address(self) -> str:
        return ""

    def _probe_disk(self) -> None:
        """On a full disk no child can say what is wrong, not even in its log, or show that it is alive."""
        now = time.monotonic()
        if now >= self._next_probe:
            self._next_probe = now + _PROBE_SECONDS
            try:
                self._run.check_writable()
                self._unwritable_since = math.inf
            except StorageError as error:
                if self._unwritable_since == math.inf:
                    self._unwritable_since = now
                    self._display.say(f"{error}. The run waits up to {self._failure.outage_seconds:g} s for that.")
                elif now - self._unwritable_since >= self._failure.outage_seconds:
                    self._end(Stop("failed", str(error)))
        if self._unwritable_since < math.inf:
            self._pool.forgive_silence()

    def _end(self, stop: Stop) -> None:
        if self._stop:
            return
        self._stop = stop
        self._chaos.calm()
        self._give_up = time.monotonic() + self._failure.outage_seconds
        try:
            self._run.request_stop(stop)
        except StorageError:
            self._give_up = 0


class SyncerSupervisor(Supervisor):
    """Of the syncer too, whether it is a child or was promoted by an island, and of its shards."""

    def __init__(
        self, run: RunDirectory, spec: RunSpec, pool: ProcessPool, display: Display, events: EventWriter
    ) -> None:
        super().__init__(run, spec, pool, display, events)  # islands first, since forking a syncer takes a while
        self._syncers = SyncerProcesses(LeaderLeases(run.leases))
        self._syncer = pool.add(SYNCER, lambda _host: pool.spawner.syncer())
        self._shards = [pool.add(name, functools.partial(_spawn_shard, pool, i)) for i, name in enumerate(spec.shards)]
        self._last_in_place: dict[str, float] = {}  # when each shard last was with the coordinator, or had none

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._syncers.kill()

    def _refresh(self) -> None:
        super()._refresh()
        if self._syncers.follow():
            for role in *self._islands, *self._shards:
                if role.is_vacant and not role.give_up_reason:
                    role.start_at = 0  # it was sent home by a syncer that died before it could end the run
        lease = self._syncers.lease
        if lease.pid in self._syncer.pids and lease.epoch == self._display.progress.begun_in_epoch:
            self._syncer.has_worked = self._syncer.is_working = True
        if not any(pid in self._syncers for pid in self._syncer.pids):
            self._pool.end_if_silent(self._syncer, self._syncer.started, self._failure.startup_seconds)
        self._syncers.kill(lambda lease: self._pool.is_stuck(SYNCER, lease.renewed, self._failure.heartbeat_seconds))
        for role in self._shards:
            self._watch_shard(role)

    def _watch_shard(self, role: RoleProcesses) -> None:
        shard = self._display.progress.shards.get(role.name)
        lease = self._syncers.lease
        if not (shard and shard.pid in role.pids):
            return self._pool.end_if_silent(role, role.started, self._failure.startup_seconds)
        if not role.is_working or shard.epoch == lease.epoch or not self._syncers.is_lease_live:
            self._last_in_place[role.name] = clock.now()
        role.has_worked = role.is_working = True
        return self._pool.end_if_silent(role, self._last_in_place[role.name], self._failure.heartbeat_seconds)

    def _keep_running(self, exits: Exits) -> None:
        self._note_syncer(exits)
        self._note_shards(exits)
        is_deserted = not self._syncers.is_lease_live and not any(role.children for role in self._islands)
        if self._syncer.is_vacant and is_deserted:
            self._syncer.start_at = 0  # no island is left to promote one
        if self._failure.syncer == "promote" and self._syncers.crashes > self._failure.max_restarts:
            self._end(Stop("failed", f"syncers kept failing, with failure.max_restarts={self._failure.max_restarts}"))
        super()._keep_running([(role, child) for role, child in exits if role in self._islands])

    def _is_winding_down(self, exits: Exits) -> bool:
        """A syncer that is saving, or one that could save what islands hold."""
        if self._shards and not self._display.progress.end:
            self._note_shards(exits)
            self._pool.start_due(*self._shards)
        if self._syncers.lease.pid in self._syncer.pids or self._syncers.is_lease_held:
            return True
        if self._display.progress.end or not self._holds_work or not self._stop or self._stop.state == "failed":
            return False
        self._note_syncer(exits)
        self._pool.start_due(self._syncer)
        return self._failure.syncer != "stop" and not self._syncer.give_up_reason

    def _note_syncer(self, exits: Exits) -> None:
        child = next((child for role, child in exits if role is self._syncer), None)
        if child is None or (self._syncers.lease.pid != child.process.pid and self._syncers.is_lease_held):
            return  # it is running, or a promoted syncer has the run
        policy = self._failure.syncer
        # Islands can only promote a successor to a syncer that they have known.
        is_ours = policy == "restart" or (policy == "promote" and not self._syncer.has_worked)
        self._pool.plan_restart(self._syncer, child, wanted=is_ours)
        if self._syncer.give_up_reason or policy == "stop":
            reason = self._syncer.give_up_reason or f"the syncer {child.outcome}, and failure.syncer is stop"
            self._end(Stop("failed", reason))

    def _note_shards(self, exits: Exits) -> None:
        is_wanted = self._failure.syncer != "stop"
        for role, child in (each for each in exits if each[0] in self._shards and each[1].process.returncode):
            self._pool.plan_restart(role, child, is_wanted)
            if role.give_up_reason or not is_wanted:
                self._end(
                    Stop("failed", role.give_up_reason or f"{role.name} {child.outcome}, and failure.syncer is stop")
                )

    def _pid_of(self, name: str, host: int) -> int | None:
        return self._syncers.current_pid if name == SYNCER else super()._pid_of(name, host)

    def _syncer_address(self) -> str:
        return self._syncers.lease.address


def _spawn_shard(pool: ProcessPool, index: int, _host: int) -> Child:
    return pool.spawner.shard(index)
