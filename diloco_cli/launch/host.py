"""The life of one host of an island: form the runtime, compile, and then lead or follow."""

import contextlib
import dataclasses
import functools
import os
import signal
import sys
from dataclasses import dataclass

from diloco_cli.errors import LOG_MARK, REGROUP_EXIT_CODE
from diloco_cli.island import runtime
from diloco_cli.island.data_parallel import DataParallel
from diloco_cli.island.hosts import Hosts
from diloco_cli.island.mesh import build_mesh
from diloco_cli.island.process import Island
from diloco_cli.island.replica import Replica
from diloco_cli.island.trainer import Trainer
from diloco_cli.island.training import Training
from diloco_cli.launch.children import Spawner
from diloco_cli.launch.muster import Muster
from diloco_cli.launch.promotion import ready_to_promote
from diloco_cli.launch.signals import catching_stops
from diloco_cli.report.tracking import tracking
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import IslandSpec
from diloco_cli.store.checkpoints import Checkpoints
from diloco_cli.store.claims import Claims, Tenure
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.events import EventWriter
from diloco_cli.store.locks import first_goes_alone
from diloco_cli.store.progress import Progress
from diloco_cli.transport.client import Target
from diloco_cli.transport.security import Security


@dataclass
class Host:
    run: RunDirectory
    spec: RunSpec
    island: IslandSpec
    index: int
    born: float
    lifeline: int | None
    dial: str | None  # in place of the address in the syncer's claim

    def live(self) -> int:
        """Returns the exit code."""
        security = Security.of(self.run, self.spec.network)
        with contextlib.ExitStack() as self._stack:
            self._signals: list[signal.Signals] = []
            self._muster, self._leads = None, False
            if self.island.shape.hosts > 1:
                self._muster = self._stack.enter_context(Muster(self.run, self.spec, self.island, self.index))
            if (formed := self._form()) is None:
                return 0
            hosts, events = formed
            code = (
                self._with_syncer(hosts, events, security)
                if self.spec.method.has_syncer
                else self._alone(hosts, events)
            )
            hosts.dismiss(code)
            return code

    def _form(self) -> tuple[Hosts, EventWriter | None] | None:
        """Starts the runtime, on the hosts that there are. Only the first of them records events."""
        declared, pids, membership = self.island.shape, [os.getpid()], None
        if self._muster:
            if (members := self._muster.gather()) is None:
                return None
            own, shape = self._muster.own, declared.on(len(members))
            assert shape is not None, "only hosts that a mesh fits are gathered"
            self.island, pids = dataclasses.replace(self.island, shape=shape), [each.pid for each in members]
            if len(members) > 1:
                index = [each.host for each in members].index(own.host)
                coordinator = f"{members[0].address}:{members[0].port}"
                membership = runtime.Membership(index, len(members), coordinator, own.address)
        events, shape = None, self.island.shape
        runtime.start(shape.chip, self.spec.failure, membership)
        hosts = Hosts(shape.batch_size, self._is_told_to_leave)
        if hosts.is_first:  # on TPUs by its place in the slice, and not in the formation
            self._leads = True
            events = self._stack.enter_context(EventWriter(self.run.events, self.island.name))
            events.record(
                "island_started",
                island=self.island.name,
                pid=os.getpid(),
                pids=pids,
                missing_hosts=declared.hosts - shape.hosts,
                mesh=shape.mesh.sizes,
                batch_size=shape.batch_size,
            )
        return hosts, events

    def _with_syncer(self, hosts: Hosts, events: EventWriter | None, security: Security) -> int:
        run, spec, island = self.run, self.spec, self.island
        # Of the islands that start together on one machine, all but the first then find the cache filled.
        in_turn = first_goes_alone(run.lock("compile"), spec.failure.heartbeat_seconds)
        with in_turn if spec.platform.compile_cache and hosts.count == 1 else contextlib.nullcontext():
            trainer = self._trainer(hosts)
            replica = Replica(spec, trainer, hosts)
        training = Training(run, spec, trainer, hosts, replica.anchors.global_model)
        self._signals = self._stack.enter_context(catching_stops())
        if events is None:
            return hosts.follow(training, replica.anchors)
        if spec.failure.syncer == "promote":
            # A joined island's lifeline is not the run's: the syncer must outlive it.
            spawner = Spawner(run, spec, None if island.extra else self.lifeline)
            record = functools.partial(events.record, island=island.name)
            parameters = sum(replica.layout.parameters)
            self._stack.enter_context(ready_to_promote(run, spawner, spec.failure.claim_seconds, parameters, record))
        find_syncer = functools.partial(_find_syncer, Claims(run.claims), self.dial)
        has_ended = Island(run, spec, island, training, replica, events, self.born).train(find_syncer, security)
        return 0 if has_ended else self._leaving_code()

    def _alone(self, hosts: Hosts, events: EventWriter | None) -> int:
        run, spec, failure, checkpoints = self.run, self.spec, self.spec.failure, Checkpoints(self.run.checkpoints)
        trainer = self._trainer(hosts)
        training = Training(run, spec, trainer, hosts, lambda: trainer.params)
        self._signals = self._stack.enter_context(catching_stops())
        if events is None:
            return hosts.follow(training)
        claims, saved_epoch = Claims(run.claims), checkpoints.newest_epoch()
        with Tenure(claims, "", failure.claim_seconds, 2 * failure.progress_seconds, saved_epoch) as tenure:
            with tracking(run, spec, since=tenure.predecessor.renewed if tenure.predecessor else 0.0):
                loop = DataParallel(spec, self.island.name, trainer, training, checkpoints, events)
                if stop := loop.train(tenure, run.read_stop):
                    run.write_summary(Progress.read(run, spec).summary())
            return int(stop.state == "failed") if stop else self._leaving_code()

    def _trainer(self, hosts: Hosts) -> Trainer:
        """Once there is a checkpoint, whatever an island starts with is replaced."""
        is_needed = self.spec.init.source and hosts.agree(not Checkpoints(self.run.checkpoints).complete())
        shape = self.island.shape
        return Trainer(self.spec, shape, build_mesh(shape), self.run.initial_model if is_needed else None)

    def _is_told_to_leave(self) -> bool:
        return bool(self._signals) or bool(self._leads and self._muster and self._muster.could_grow)

    def _leaving_code(self) -> int:
        if self._muster and self._muster.could_grow and not self._signals:
            print(f"{LOG_MARK}a host has returned, and the island grows", file=sys.stderr)
            return REGROUP_EXIT_CODE
        return 128 + (self._signals[0] if self._signals else signal.SIGTERM)


def _find_syncer(claims: Claims, dial: str | None) -> Target | None:
    claim = claims.current()
    return Target(claim.epoch, claim.address, dial or claim.address) if claim and claim.is_live else None
