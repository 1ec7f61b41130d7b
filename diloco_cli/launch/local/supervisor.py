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
from diloco_cli.launch.local.storage_watch import StorageWatch
from diloco_cli.launch.local.syncer_processes import SyncerProcesses
from diloco_cli.launch.roster import record_launch
from diloco_cli.protocol.actions import Stop
from diloco_cli.report.display import Display
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import SYNCER
from diloco_cli.store.checkpointing.checkpoints import Checkpoints
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.history.events import EventWriter
from diloco_cli.store.history.summary import write_summary
from diloco_cli.store.leader_lease import LeaderLeases
from diloco_cli.worker.oversight import oversee_end
from diloco_cli.worker.processes import Child
from diloco_cli.worker.signals import catching_stops

Exits = list[tuple[RoleProcesses, Child]]


def supervise(run: RunDirectory, spec: RunSpec, introduction: list[str]) -> int:
    """Shows the run until it ends, and returns the exit code."""
    with catching_stops() as signals, Display(run, spec) as display, EventWriter(run.events, "supervisor") as events:
        for line in introduction:
            display.say(line)
        record_launch(spec, events)
        supervisor_class = SyncerSupervisor if spec.method.has_syncer else Supervisor
        try:
            with (
                ProcessPool(run, spec, events) as pool,
                supervisor_class(run, spec, pool, display, events) as supervisor,
            ):
                stop = supervisor.run_to_end(signals)
        except DirectoryGone:
            _remove_unfinished_save(run)
            raise

        with contextlib.suppress(StorageError):  # that may be why the run has ended
            display.refresh()
        if not display.progress.end:  # no syncer has recorded the end
            events.record("run_end", state=stop.state, reason=stop.reason)
            # The event is added directly and not read back, since a full disk may be why the run has ended.
            display.progress.add({"event": "run_end", "state": stop.state, "reason": stop.reason})
            if len(signals) < 2:
                oversee_end(run, spec, stop)
        try:
            write_summary(run, spec, display.timeline)
        except StorageError as error:
            display.say(f"No summary: {error}.")
    return display.conclude(signals)


def _remove_unfinished_save(run: RunDirectory) -> None:
    """Removes what a save has left at the path of a run whose directory is gone.

    Orbax makes the folders again that are taken away while it saves. A directory that holds anything but unpublished
    checkpoints is something else, and stays.
    """
    at_same_path = RunDirectory(str(run.path))
    has_only_checkpoints = at_same_path.path.entries().keys() == {at_same_path.checkpoints.name}
    if has_only_checkpoints and Checkpoints(at_same_path.checkpoints).are_all_unpublished():
        at_same_path.path.remove()


class Supervisor(contextlib.AbstractContextManager["Supervisor"]):
    """Keeps a run's islands alive, which is all that `method=data_parallel` has."""

    def __init__(
        self, run: RunDirectory, spec: RunSpec, pool: ProcessPool, display: Display, events: EventWriter
    ) -> None:
        self._run = run
        self._failure = spec.failure
        self._pool = pool
        self._display = display
        self._quorum = min(spec.failure.quorum, spec.active_slots)
        self._chaos = FaultInjector(spec, display.progress, pool, self._pid_of, self._syncer_address, events)
        self._islands = [pool.add_island(island, self._chaos.detour(island.name)) for island in spec.islands]
        self._stop: Stop | None = None  # why this supervisor has asked the run to end, once it has
        self._give_up_at = math.inf  # when it stops waiting for the run to save
        self._storage = StorageWatch(run, spec.failure.outage_seconds, display.say)

    def __exit__(self, *_: object) -> None:
        self._chaos.close()

    def run_to_end(self, signals: list[signal.Signals]) -> Stop:
        """Looks after the processes until the run has ended. Returns why it has, in case no syncer has said so."""
        while time.monotonic() < self._give_up_at and len(signals) < 2:
            exits = list(self._pool.exits())
            self._look_at_the_run(is_urgent=bool(exits))

            if signals and not self._stop:
                self._display.say("Saving and stopping. A second signal ends the run at once.")
                self._end(Stop("stopped", f"got {signals[0].name}"))
            if not (self._stop or self._display.progress.end):
                self._keep_running(exits)
            elif not self._is_winding_down(exits):
                break
            time.sleep(POLL_SECONDS)
        return self._stop or Stop("stopped", "it was ended at once")

    def _look_at_the_run(self, is_urgent: bool) -> None:
        """Reads what is new in the run's directory, and fails the run if that has been out of order for too long.

        Without its storage, no child can say what is wrong or show that it is alive. So no silence counts meanwhile.
        """
        failure = self._storage.look(self._refresh, is_urgent)
        if failure:
            self._end(Stop("failed", failure))
        if self._storage.is_out_of_order:
            self._pool.forgive_silence()

    def _refresh(self) -> None:
        self._display.refresh()

    def _keep_running(self, exits: Exits) -> None:
        """Ends silent processes, restarts those that have exited, and injects the faults that are due."""
        progress = self._display.progress
        for role in self._islands:
            self._pool.watch_island(role, progress.islands[role.name])
        for role, child in exits:
            if child.process.returncode and not role.is_retired:
                self._pool.plan_restart(role, child, wanted=self._failure.on_fault == "continue")
                self._island_exited(role, child)
        try:
            if not (self._stop or self._storage.is_out_of_order):
                self._pool.start_due()
                self._chaos.tick(progress)
        except StorageError as error:
            self._end(Stop("failed", str(error)))

    def _is_winding_down(self, exits: Exits) -> bool:
        """Returns whether there is anything left to wait for, now that the run is ending."""
        return self._holds_work

    @property
    def _holds_work(self) -> bool:
        """Whether any island is running that may have work to save."""
        return any(role.children and role.is_working for role in self._islands)

    def _island_exited(self, role: RoleProcesses, child: Child) -> None:
        """Fails the run if it cannot, or must not, go on after this island's exit."""
        supervised = sum(not island.is_vacant for island in self._islands)
        joined = sum(island.extra and island.is_active for island in self._display.progress.islands.values())
        request = None
        with contextlib.suppress(StorageError):
            request = self._run.read_stop()
        if request and request.state == "failed":  # the island has found that nobody can go on
            self._end(request)
        elif self._failure.on_fault == "stop":
            self._end(Stop("failed", f"{child.name} {child.outcome}, and failure.on_fault is stop"))
        elif role.give_up_reason and not role.has_worked:
            self._end(Stop("failed", role.give_up_reason))
        elif supervised + joined < self._quorum:
            self._end(Stop("failed", f"no quorum is left: {role.give_up_reason}"))

    def _pid_of(self, name: str, host: int) -> int | None:
        child = self._pool.roles[name].children.get(host)
        return child.process.pid if child else None

    def _syncer_address(self) -> str:
        return ""

    def _end(self, stop: Stop) -> None:
        """Asks the run to save and end, and sets how long to wait for that. Only the first reason counts."""
        if self._stop:
            return
        self._stop = stop
        self._chaos.calm()
        self._give_up_at = time.monotonic() + self._failure.outage_seconds
        try:
            self._run.request_stop(stop)
        except StorageError:
            self._give_up_at = 0  # nobody will see the request, so there is nothing to wait for


class SyncerSupervisor(Supervisor):
    """Keeps the islands, the shards and the syncer alive, whether that is a child or was promoted by an island."""

    def __init__(
        self, run: RunDirectory, spec: RunSpec, pool: ProcessPool, display: Display, events: EventWriter
    ) -> None:
        super().__init__(run, spec, pool, display, events)  # islands first, since forking a syncer takes a while
        self._lease_holders = SyncerProcesses(LeaderLeases(run.leases))
        self._syncer = pool.add(SYNCER, lambda _host: pool.spawner.syncer())
        self._shards = [
            pool.add(name, functools.partial(_spawn_shard, pool, index)) for index, name in enumerate(spec.shards)
        ]
        # By shard: the last time at which it was connected to the syncer, or there was no syncer to connect to.
        self._last_in_place: dict[str, float] = {}

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._lease_holders.kill()

    def _refresh(self) -> None:
        """Refreshes the display, follows the leader lease, and ends any syncer or shard that is stuck."""
        super()._refresh()
        is_new_epoch = self._lease_holders.follow()
        if is_new_epoch:
            for role in (*self._islands, *self._shards):
                if role.is_vacant and not role.give_up_reason:
                    role.start_at = 0  # it was sent home by a syncer that died before it could end the run
        self._watch_syncers()
        for role in self._shards:
            self._watch_shard(role)

    def _watch_syncers(self) -> None:
        """Ends a syncer that takes too long to get the leader lease, and any that has stopped renewing its own."""
        syncer = self._syncer
        lease = self._lease_holders.lease
        if lease.pid in syncer.pids and lease.epoch == self._display.progress.begun_in_epoch:
            syncer.has_worked = True
            syncer.is_working = True
        has_taken_lease = any(pid in self._lease_holders for pid in syncer.pids)
        if not has_taken_lease:
            self._pool.end_if_silent(syncer, syncer.started, self._failure.startup_seconds)
        self._lease_holders.kill(
            lambda held: self._pool.is_stuck(SYNCER, held.renewed, self._failure.heartbeat_seconds)
        )

    def _watch_shard(self, role: RoleProcesses) -> None:
        """Ends a shard that takes too long to start, or to follow the coordinator into a new epoch."""
        shard = self._display.progress.shards.get(role.name)
        if not (shard and shard.pid in role.pids):  # its present process has recorded nothing yet
            self._pool.end_if_silent(role, role.started, self._failure.startup_seconds)
            return

        has_just_started = not role.is_working
        is_with_coordinator = shard.epoch == self._lease_holders.lease.epoch
        if has_just_started or is_with_coordinator or not self._lease_holders.is_lease_live:
            self._last_in_place[role.name] = clock.now()
        role.has_worked = True
        role.is_working = True
        self._pool.end_if_silent(role, self._last_in_place[role.name], self._failure.heartbeat_seconds)

    def _keep_running(self, exits: Exits) -> None:
        self._handle_syncer_exit(exits)
        self._handle_shard_exits(exits)
        is_deserted = not self._lease_holders.is_lease_live and not any(role.children for role in self._islands)
        if self._syncer.is_vacant and is_deserted:
            self._syncer.start_at = 0  # no island is left to promote one
        if self._failure.syncer == "promote" and self._lease_holders.crashes > self._failure.max_restarts:
            self._end(Stop("failed", f"syncers kept failing, with failure.max_restarts={self._failure.max_restarts}"))
        super()._keep_running([(role, child) for role, child in exits if role in self._islands])

    def _is_winding_down(self, exits: Exits) -> bool:
        """Returns whether a syncer is still saving, or one could be started to save what the islands hold.

        It restarts the syncer and the shards that this needs.
        """
        if self._shards and not self._display.progress.end:
            self._handle_shard_exits(exits)
            self._pool.start_due(*self._shards)
        if self._lease_holders.lease.pid in self._syncer.pids or self._lease_holders.is_lease_held:
            return True

        is_stopping_in_order = self._stop is not None and self._stop.state != "failed"
        is_worth_saving = is_stopping_in_order and self._holds_work and not self._display.progress.end
        if not is_worth_saving:
            return False
        self._handle_syncer_exit(exits)
        self._pool.start_due(self._syncer)
        return self._failure.syncer != "stop" and not self._syncer.give_up_reason

    def _handle_syncer_exit(self, exits: Exits) -> None:
        """Restarts a syncer that has exited, leaves it to the islands or fails the run, as `failure.syncer` says."""
        child = next((child for role, child in exits if role is self._syncer), None)
        if child is None:
            return
        if self._lease_holders.lease.pid != child.process.pid and self._lease_holders.is_lease_held:
            return  # a promoted syncer has the run

        policy = self._failure.syncer
        # Islands can only promote a successor to a syncer that they have known.
        is_ours_to_restart = policy == "restart" or (policy == "promote" and not self._syncer.has_worked)
        self._pool.plan_restart(self._syncer, child, wanted=is_ours_to_restart)
        if self._syncer.give_up_reason or policy == "stop":
            reason = self._syncer.give_up_reason or f"the syncer {child.outcome}, and failure.syncer is stop"
            self._end(Stop("failed", reason))

    def _handle_shard_exits(self, exits: Exits) -> None:
        """Plans the restart of each shard that has failed, or fails the run if there is to be none."""
        is_restart_wanted = self._failure.syncer != "stop"
        for role, child in exits:
            if role not in self._shards or not child.process.returncode:
                continue
            self._pool.plan_restart(role, child, wanted=is_restart_wanted)
            if role.give_up_reason or not is_restart_wanted:
                reason = role.give_up_reason or f"{role.name} {child.outcome}, and failure.syncer is stop"
                self._end(Stop("failed", reason))

    def _pid_of(self, name: str, host: int) -> int | None:
        return self._lease_holders.current_pid if name == SYNCER else super()._pid_of(name, host)

    def _syncer_address(self) -> str:
        return self._lease_holders.lease.address


def _spawn_shard(pool: ProcessPool, index: int, _host: int) -> Child:
    return pool.spawner.shard(index)
