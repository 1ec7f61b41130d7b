"""The simulated syncer with the real merge, and real checkpoints and leader leases, so that the run can be resumed."""

import contextlib
from concurrent import futures
from typing import Any

from diloco_cli.algorithm.fragments import Layout
from diloco_cli.protocol import actions as act
from diloco_cli.protocol.coordinator.coordinator import Coordinator
from diloco_cli.protocol.messages import Copy
from diloco_cli.protocol.state import RestoredState
from diloco_cli.simulate.virtual_syncer import VirtualSyncer
from diloco_cli.spec.hardware import usable_cores
from diloco_cli.store.checkpointing.checkpoints import Checkpoints
from diloco_cli.store.checkpointing.recovery import Recovery
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.leader_lease import Leadership
from diloco_cli.syncer.checkpoint_writer import CheckpointWriter
from diloco_cli.syncer.global_model import closing_figures, restore
from diloco_cli.syncer.merger import Merger


class TrainingSyncer(VirtualSyncer):
    def __init__(self, run: RunDirectory, lease: contextlib.ExitStack, *parts: Any) -> None:
        """`lease` holds the present epoch's."""
        super().__init__(*parts)
        self._lease, self._recovery = lease, Recovery(run, lambda event, **fields: self._record(event, fields))
        self._run, self._spec, self._checkpoints = run, self._scenario.spec, Checkpoints(run.checkpoints)
        self._merger = Merger(Layout.of(self._spec.weights(), self._spec.method.fragments), self._spec, usable_cores())

    def figures(self) -> dict[str, Any]:
        return closing_figures(self._coordinator, self._merger.layout) if self._coordinator else {}

    def _take_over(self) -> RestoredState:
        self._lease.close()
        self.leadership = self._lease.enter_context(Leadership.of(self._run, self._spec.failure))
        self._epoch, settings = self.leadership.epoch, self._spec.checkpoint
        self._writer = CheckpointWriter(
            self._checkpoints, settings, self._merger.layout, self._merger, self._current, self.leadership
        )
        self._record("syncer_started", {"pid": None, "epoch": self._epoch, "address": None})
        self._merger.forget()
        return restore(self._checkpoints, self._recovery.starting_point(), self._merger)

    def _count_replacement(self) -> None:
        self._recovery.count_replacement()

    def _roll_back(self, order: act.RollBack) -> None:
        self._recovery.roll_back(order, self._epoch)
        self._killed_at = None
        self.start()

    def _current(self, fragment: int) -> Copy:
        assert self._coordinator is not None
        return self._coordinator.replication.fragments[fragment]

    def _merge(self, job: act.Merge) -> act.Merged:
        return self._merger.step(job)

    def _begin_checkpoint(self, action: act.BeginCheckpoint) -> None:
        futures.wait([self._writer.begin(action)])

    def _publish(self, action: act.FinishCheckpoint, coordinator: Coordinator) -> act.Checkpointed:
        return self._writer.finish(action).result()
