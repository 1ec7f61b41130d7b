"""The life cycle of one host of an island: form the runtime, compile, and then lead or follow."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import signal
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from diloco_cli.data.fetched_order import FetchedOrder
from diloco_cli.data.order import DataOrder, Order
from diloco_cli.errors import REGROUP_EXIT_CODE, REPLACE_EXIT_CODE, InputError, StorageError, TokensLost, log_cause
from diloco_cli.inference.tasks.during_run import benchmarks_for
from diloco_cli.island.anchors import Anchors
from diloco_cli.island.data_parallel import DataParallel
from diloco_cli.island.host_rows import HostRows
from diloco_cli.island.loop import Island
from diloco_cli.island.syncer_link import SyncerLink
from diloco_cli.protocol.actions import RollBack, Stop
from diloco_cli.protocol.messages import Exit
from diloco_cli.report.peaks import peak_of
from diloco_cli.spec.platforms import Scheduled
from diloco_cli.spec.prices import island_price
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import IslandSpec
from diloco_cli.store.checkpointing.checkpoints import Checkpoints
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.location import Disk
from diloco_cli.store.files.locks import first_goes_alone
from diloco_cli.store.files.polling import polling
from diloco_cli.store.history.events import EventWriter
from diloco_cli.store.history.summary import end_without_syncer
from diloco_cli.store.leader_lease import Leadership, Superseded
from diloco_cli.train import runtime
from diloco_cli.train.compile_cache import compiler
from diloco_cli.train.multihost import Hosts
from diloco_cli.train.sharding import build_mesh
from diloco_cli.train.state import TrainState
from diloco_cli.train.trainer import Trainer, TrainingData
from diloco_cli.transport.call import Dialling, Target
from diloco_cli.transport.client import NoSyncer
from diloco_cli.transport.file_service import RemoteLocation
from diloco_cli.transport.security import Security
from diloco_cli.weights.initial import InitialModel
from diloco_cli.worker.fault_injection import injecting_own_faults
from diloco_cli.worker.health.diagnostics import check_at_start
from diloco_cli.worker.oversight import oversee_end, overseeing
from diloco_cli.worker.processes import Spawner
from diloco_cli.worker.remote_bootstrap import can_read_tokens
from diloco_cli.worker.rendezvous import Presence, Rendezvous
from diloco_cli.worker.shared_download import download_together
from diloco_cli.worker.signals import catching_stops
from diloco_cli.worker.syncer_failover import find_syncer, ready_to_promote
from diloco_cli.worker.watchdog import Watchdog


@dataclass
class Host:
    """The process of one host of an island. The first host leads, and the others repeat its calls on the devices."""

    run: RunDirectory
    spec: RunSpec
    island: IslandSpec
    index: int
    security: Security
    started_at: float
    parent_pipe: int | None  # is given by a supervisor, which then also watches the process
    dial: str | None  # is dialled in place of the address in the syncer's leader lease
    shard_dials: Sequence[str] = ()  # are dialled in place of the addresses that the shards advertise

    def run_to_end(self) -> int:
        """Joins the island's runtime, trains until the island ends or leaves, and returns the exit code."""
        with contextlib.ExitStack() as self._stack:
            self._signals: list[signal.Signals] = []
            self._has_found_tokens = False
            self._rendezvous: Rendezvous | None = None
            self._watchdog = Watchdog(self.spec.failure.startup_seconds)
            if self.parent_pipe is None:
                self._stack.enter_context(self._watchdog)
            if self.island.shape.hosts > 1:
                self._rendezvous = self._stack.enter_context(Rendezvous(self.run, self.spec, self.island, self.index))

            formed = self._form()
            if formed is None:
                return 0
            hosts, events = formed
            train = self._train_with_syncer if self.spec.method.has_syncer else self._train_data_parallel
            try:
                code = train(hosts, events)
            except TokensLost as error:
                self._fail_the_run_over(error)
                raise
            hosts.dismiss(code)
            return code

    def _form(self) -> tuple[Hosts, EventWriter | None] | None:
        """Starts the runtime on the hosts that there are, or returns None if the run ends before they have gathered.

        Only the first host records the island's events, so the others get None in place of a writer.
        """
        declared_hosts = self.island.shape.hosts
        pids = [os.getpid()]
        rank = None
        if self._rendezvous:
            members = self._rendezvous.gather()
            if members is None:
                return None
            pids = [member.pid for member in members]
            rank = self._take_place_among(members, self._rendezvous.own)

        shape = self.island.shape
        startup_seconds = self.spec.failure.startup_seconds
        self._watchdog.expect(stuck_seconds=startup_seconds, frozen_seconds=startup_seconds)
        runtime.start(shape.chip, self.spec, rank)
        hosts = Hosts(shape.batch_size, self._check_in)

        events = None
        if hosts.is_first:  # on TPUs, that follows from its place in the slice, and not in the formation
            if self._rendezvous:
                self._rendezvous.leads = True
            events = self._stack.enter_context(EventWriter(self.run.events, self.island.name))
            events.record(
                "island_started",
                island=self.island.name,
                pid=os.getpid(),
                pids=pids,
                host_names=hosts.names,
                missing_hosts=declared_hosts - shape.hosts,
                mesh=shape.mesh.shown,
                batch_size=shape.batch_size,
                peak=peak_of(self.spec, self.island),
                price=island_price(self.spec, self.island),
            )
        if self.spec.failure.stragglers.check_at_start:
            with EventWriter(self.run.events, self.island.name) as host_events:
                check_at_start(shape, functools.partial(host_events.record, island=self.island.name))
        return hosts, events

    def _take_place_among(self, members: Sequence[Presence], this_host: Presence) -> runtime.HostRank | None:
        """Fits the island's shape to the hosts that have gathered. Returns this one's rank, or None if it is alone."""
        declared = self.island.shape
        shape = declared.on(len(members))
        assert shape is not None, "only hosts that a mesh fits are gathered"
        self.island = dataclasses.replace(self.island, shape=shape)

        first = members[0]
        index = [member.host for member in members].index(this_host.host)
        if shape.chip.platform == "tpu" and shape.slices < declared.slices:
            runtime.renumber_slices(shape.slices, index // shape.hosts_that_stand_together, first.address)
        if len(members) == 1:
            return None
        coordinator = f"{first.address}:{first.port}"
        return runtime.HostRank(index, len(members), coordinator, this_host.address)

    def _train_with_syncer(self, hosts: Hosts, events: EventWriter | None) -> int:
        """Trains as an island of a method that has a syncer, and returns the exit code."""
        run = self.run
        spec = self.spec
        island = self.island

        # Of the islands that start together on one machine, all but the first then find the cache filled.
        in_turn = first_goes_alone(run.lock("compile"), spec.failure.heartbeat_seconds)
        takes_turns = spec.compile_cache and hosts.count == 1 and self.parent_pipe is not None
        with in_turn if takes_turns else contextlib.nullcontext():
            anchors = Anchors(spec, self._train_state(hosts), hosts)
        trainer = self._get_to_work(anchors.state, hosts, events)
        trainer.evaluated_model = anchors.global_model

        gbps = spec.link_of(island.pool).island_gbps
        dialling = Dialling(spec.network, self.security, spec.failure.heartbeat_seconds, gbps)
        shard_count = spec.topology.syncer_shards
        rows = self._stack.enter_context(
            HostRows(island.name, anchors, shard_count, dialling, trainer.checkpoints, self._anchors_folder())
        )
        if events is None:  # this is not the first host
            return hosts.follow(trainer, anchors, rows, self._task_model)

        if spec.failure.syncer == "promote" and not run.scratch:
            self._watch_for_silent_syncer(anchors, events)
        loop = Island(run, spec, island, trainer, anchors, rows, events, self.started_at)
        try:
            dismissal = loop.train(SyncerLink(spec, rows, dialling, self._find_syncer, self.shard_dials))
        except NoSyncer as error:
            self._give_the_run_up(error)
            raise
        return self._wind_up(dismissal, rows)

    def _watch_for_silent_syncer(self, anchors: Anchors, events: EventWriter) -> None:
        """Keeps this host ready, until it exits, to start the successor of a syncer that has fallen silent."""
        spec = self.spec
        # A joined island's parent pipe is not the run's: the syncer must outlive it.
        spawner = Spawner(self.run, spec, None if self.island.extra else self.parent_pipe)
        record = functools.partial(events.record, island=self.island.name)
        parameters = 0 if spec.shards else sum(anchors.layout.parameters)  # with shards, the syncer holds none
        self._stack.enter_context(ready_to_promote(self.run, spawner, spec.failure.claim_seconds, parameters, record))

    def _wind_up(self, dismissal: Exit | None, rows: HostRows) -> int:
        """Removes the files that the island will not need again, and returns the exit code.

        `dismissal` is None if the island has left by itself.
        """
        run = self.run
        if dismissal and dismissal.starts_over:
            log_cause(dismissal.reason)
            return REGROUP_EXIT_CODE
        if dismissal and dismissal.blamed is not None:
            log_cause(dismissal.reason)
            if isinstance(self.spec.platform, Scheduled):
                run.blame(self.island.name).write(dismissal.blamed.encode())
            return REPLACE_EXIT_CODE
        if dismissal or self.island.extra:
            rows.discard_saved()
        return 0 if dismissal else self._leaving_code()

    def _train_data_parallel(self, hosts: Hosts, events: EventWriter | None) -> int:
        """Trains as the one runtime of `method=data_parallel`, and returns the exit code."""
        run = self.run
        spec = self.spec
        trainer = self._get_to_work(self._train_state(hosts), hosts, events)
        if events is None:  # this is not the first host
            return hosts.follow(trainer, self._task_model)
        with Leadership.of(run, spec.failure, stalls=2) as leadership:
            if run.read_summary():  # the run was stopped while this runtime compiled
                return 0
            with overseeing(run, spec), polling(run.path, run.read_stop) as stop_requested:
                stop = DataParallel(run, spec, self.island.name, trainer, events, leadership).train(stop_requested)
            if isinstance(stop, RollBack):
                log_cause("the run is rolled back")
                return REGROUP_EXIT_CODE
            if stop is None:
                return self._leaving_code()
            return 1 if stop.state == "failed" else 0

    def _train_state(self, hosts: Hosts) -> TrainState:
        """Compiles the step, and builds the state that the island starts with.

        The initial model is read only if it is needed. Once there is a good checkpoint, whatever an island starts with
        is replaced, except an adapter's base or a reference.
        """
        spec = self.spec
        shape = self.island.shape
        checkpoints = Checkpoints(self.run.checkpoints)
        initial = InitialModel(self.run.initial_model, spec, download_together)
        mesh = build_mesh(shape)

        needs_initial_model = spec.keeps_initial_model
        if spec.init.source and not spec.keeps_initial_model:
            has_checkpoint = bool(checkpoints.last_good() if initial.is_staged else checkpoints.complete())
            needs_initial_model = hosts.agree(not has_checkpoint)

        read_weights = initial.read if needs_initial_model else None
        state = TrainState(spec, shape, mesh, read_weights, compiler(spec, shape, mesh))
        initial.checked()
        return state

    def _get_to_work(self, state: TrainState, hosts: Hosts, events: EventWriter | None) -> Trainer:
        """Returns the trainer, and ends the start-up: signals are caught, faults injected and deadlines tightened."""
        data = TrainingData.of(self.run, self.spec, self._order())
        trainer = Trainer(self.run, self.spec, self.island.name, state, hosts, data)
        self._has_found_tokens = True
        benchmarks = benchmarks_for(
            self.run, self.spec, trainer, events.record if events else lambda *_, **_fields: None
        )
        trainer.benchmarks = benchmarks
        self._task_model = benchmarks.model if benchmarks else None
        self._signals = self._stack.enter_context(catching_stops())
        self._stack.enter_context(
            injecting_own_faults(self.run, self.spec, self.island.name, self.index, trainer.injected.impose)
        )
        # The watchdog's deadlines are twice the syncer's, whose judgement comes first.
        failure = self.spec.failure
        self._watchdog.expect(stuck_seconds=2 * failure.progress_seconds, frozen_seconds=2 * failure.heartbeat_seconds)
        return trainer

    def _order(self) -> Order:
        """Returns the run's order of sequences: read from the tokens if this host can, and else through the syncer."""
        if isinstance(self.run.path, RemoteLocation) and not can_read_tokens(self.spec):
            return self._stack.enter_context(FetchedOrder(self.spec, self.run.path.rows))
        return DataOrder.of(self.spec)

    def _check_in(self) -> bool:
        """Tells the watchdog that the step thread is alive, and returns whether this host has to leave.

        The step thread calls this at every turn. A host leaves on a signal, or so that its island can grow.
        """
        self._watchdog.beat()
        if self._signals:
            return True
        rendezvous = self._rendezvous
        return rendezvous is not None and rendezvous.leads and rendezvous.could_grow

    def _leaving_code(self) -> int:
        """Returns the exit code of an island that leaves by itself: to grow, or because a host got a signal."""
        if self._rendezvous and self._rendezvous.could_grow and not self._signals:
            log_cause("a host has returned, and the island grows")
            return REGROUP_EXIT_CODE
        return 128 + (self._signals[0] if self._signals else signal.SIGTERM)

    def _find_syncer(self) -> Target | None:
        """Returns where to dial the syncer. A host that cannot reach the run's directory has only its given address."""
        if self.run.scratch and self.dial:
            return Target(0, self.dial, self.dial)
        return find_syncer(self.run, self.dial)

    def _anchors_folder(self) -> Path | None:
        """Returns the folder in which this host saves its anchors, or None if it saves none.

        Outside the run's directory, the name differs for each run, and other users of the machine cannot guess it.
        """
        chosen = self.spec.checkpoint.anchors_dir
        if chosen is None:
            return None
        if chosen == "auto" and self.spec.is_on_this_machine and isinstance(self.run.path, Disk):
            return Path(str(self.run.anchors), self.island.name)
        parent = str(self.run.scratch or tempfile.gettempdir()) if chosen == "auto" else chosen
        digest = hashlib.sha256(f"{self.security.token} {self.spec.wandb.id}".encode()).hexdigest()[:32]
        return Path(parent, f"diloco-anchors-{digest}", self.island.name).expanduser()

    def _fail_the_run_over(self, error: TokensLost) -> None:
        """Has the run save and fail, since no restart brings back tokens that all islands share.

        An island with a copy of its own fails alone, and so does one on a node that has never seen the tokens.
        """
        are_shared = not self.run.scratch and (self._has_found_tokens or self.spec.is_on_this_machine)
        if are_shared and not self.island.extra:
            with contextlib.suppress(StorageError):
                self.run.request_stop(Stop("failed", error.reason))

    def _give_the_run_up(self, error: NoSyncer) -> None:
        """Ends the run as failed, since a scheduler would restart every island only for it to wait again.

        It does nothing under a supervisor, without access to the run's directory, or if a syncer is there after all.
        """
        if self.parent_pipe is None and not self.run.scratch:
            with contextlib.suppress(InputError, Superseded, StorageError):
                stop = Stop("failed", str(error).rstrip("."))
                end_without_syncer(self.run, self.spec, stop)
                oversee_end(self.run, self.spec, stop)
