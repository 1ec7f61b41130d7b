"""The simulated syncer with the real merge, and real checkpoints and leader leases, so that the run can be resumed."""

import contextlib
from typing import Any

from diloco_cli.algorithm.fragments import Layout
from diloco_cli.algorithm.payloads import Payloads
from diloco_cli.protocol import actions as act
from diloco_cli.protocol.shard.jobs import Job, JobResult
from diloco_cli.protocol.state import RestoredState
from diloco_cli.simulate.event_queue import EventQueue
from diloco_cli.simulate.network import SimulatedNetwork
from diloco_cli.simulate.scenario import Scenario
from diloco_cli.simulate.syncer import Note, SimulatedSyncer
from diloco_cli.store.checkpointing.checkpoints import Checkpoints
from diloco_cli.store.checkpointing.recovery import Recovery
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.leader_lease import Leadership
from diloco_cli.syncer import global_model
from diloco_cli.syncer.shard_work import ShardWork


class TrainingSyncer(SimulatedSyncer):
    """A simulated syncer that holds a real global model."""

    def __init__(
        self,
        run: RunDirectory,
        lease: contextlib.ExitStack,
        scenario: Scenario,
        queue: EventQueue,
        network: SimulatedNetwork,
        record: Note,
        tape: Note,
    ) -> None:
        """`lease` is an empty stack, in which the syncer keeps the leader lease of its present epoch."""
        super().__init__(scenario, queue, network, record, tape)
        self._lease = lease
        self._recovery = Recovery(run, lambda event, **fields: self._record(event, fields))
        self._run = run
        self._spec = self._scenario.spec
        self._checkpoints = Checkpoints(run.checkpoints)
        self._layout = Layout.of(self._spec.weights(), self._spec.method.fragments)
        payloads = Payloads.of(self._spec, self._layout)
        self._portion = payloads.portion
        self._work = ShardWork(self._spec, self._checkpoints, payloads)

    def figures(self) -> dict[str, Any]:
        """Returns the figures for the run's last event, or none while the syncer is down."""
        if not self._coordinator:
            return {}
        return global_model.closing_figures(
            self._coordinator, self._layout, lambda: global_model.hash_of_only_shard(self._shard, self._portion)
        )

    def _take_over(self) -> RestoredState:
        self._lease.close()  # gives up the lease of the epoch before
        self.leadership = self._lease.enter_context(Leadership.of(self._run, self._spec.failure))
        self._epoch = self.leadership.epoch
        self._record("syncer_started", {"pid": None, "epoch": self._epoch, "address": None})
        start = self._recovery.starting_point()
        return global_model.restored_state(self._checkpoints, start, self._layout, self._spec.data.block_size)

    def _count_replacement(self) -> None:
        self._recovery.count_replacement()

    def _note_evaluation(self, tokens: int) -> None:
        self._recovery.note_evaluation(tokens)

    def _roll_back(self, order: act.RollBack) -> None:
        self._recovery.roll_back(order, self._epoch)
        self._killed_at = None  # the next epoch does not replace a lost syncer
        self.start()

    def _do(self, job: Job) -> JobResult:
        return self._work.do(job)

    def _publish(self, action: act.FinishCheckpoint) -> act.Checkpointed:
        return global_model.publish(action, [self._portion], self._checkpoints, self._spec.checkpoint, self.leadership)
