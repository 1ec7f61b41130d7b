"""Drives the coordinator with real sockets, a real clock and the disk. With one shard, it drives that too."""

import contextlib
import os
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from diloco_cli import clock
from diloco_cli.algorithm.fragments import Layout
from diloco_cli.algorithm.payloads import Payloads
from diloco_cli.algorithm.portions import Portion
from diloco_cli.errors import StorageError
from diloco_cli.protocol import actions as act
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.coordinator.coordinator import Coordinator
from diloco_cli.protocol.methods import COORDINATORS
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.protocol.shard.in_process import CoordinatorWithShard, SyncerAction, SyncerEvent
from diloco_cli.protocol.shard.jobs import Job
from diloco_cli.protocol.shard.shard import SyncerShard
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.checkpointing.checkpoints import Checkpoints
from diloco_cli.store.checkpointing.recovery import Recovery
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.polling import polling
from diloco_cli.store.history.events import EventWriter
from diloco_cli.store.history.summary import end_run
from diloco_cli.store.history.tape import TapeWriter, open_tape
from diloco_cli.store.leader_lease import Leadership
from diloco_cli.store.leave_requests import LeaveRequests
from diloco_cli.syncer import global_model
from diloco_cli.syncer.leave_desk import LeaveDesk
from diloco_cli.syncer.link_watch import POLL_SECONDS, LinkWatch
from diloco_cli.syncer.model_reader import ModelReader
from diloco_cli.syncer.shard_work import ShardWork
from diloco_cli.transport.file_service import FileService
from diloco_cli.transport.inbox import Inbox
from diloco_cli.transport.security import Security
from diloco_cli.transport.shard_links import ShardLinks
from diloco_cli.transport.sizes import Sizes

StopRequested = Callable[[], act.Stop | None]


class Syncer(contextlib.AbstractContextManager["Syncer"]):
    """The coordinator's process.

    It compiles and listens before it has the leader lease, so that it can serve as soon as it gets the lease.
    """

    def __init__(
        self, run: RunDirectory, spec: RunSpec, security: Security, started_at: float, rows: Callable[[int], bytes]
    ) -> None:
        """Starts to listen. `rows` reads training sequences for islands that cannot read the tokens."""
        self._run = run
        self._spec = spec
        self._settings = ProtocolSettings(spec)
        self._started_at = started_at
        self._checkpoints = Checkpoints(run.checkpoints)
        self._layout = Layout.of(spec.weights(), spec.method.fragments)
        whole = Payloads.of(spec, self._layout)
        self._bounds = Sizes.of(whole).bounds
        self._portions = [of_shard.portion for of_shard in whole.by_shard(spec.topology.syncer_shards)]

        # This process holds every row, unless the shards have processes of their own. Then it holds none.
        payloads = whole.on(Portion(self._layout, spans=())) if spec.shards else whole
        self._shard = SyncerShard(self._settings)
        self._work = ShardWork(spec, self._checkpoints, payloads)
        if not spec.shards:
            self._work.merger.warm_up()

        self._inbox = Inbox[Any](Sizes.of(payloads).backlog)
        file_service = FileService(run.path, rows)
        heartbeat_seconds = spec.failure.heartbeat_seconds
        self._links = ShardLinks(payloads, self._inbox, spec.network, security, heartbeat_seconds, file_service)
        self._server = self._links.server
        self.address = self._server.address

    def __exit__(self, *_: object) -> None:
        self._inbox.close()
        self._server.close(grace_seconds=0)

    def serve(self, leadership: Leadership, events: EventWriter, stop_requested: StopRequested) -> act.End:
        """Runs one epoch after another until the run ends, and then writes the run's summary."""
        events.record("syncer_started", pid=os.getpid(), epoch=leadership.epoch, address=self.address)
        self._server.first_epoch = leadership.epoch
        self._leadership = leadership
        self._events = events
        self._stop_requested = stop_requested
        self._recovery = Recovery(self._run, events.record)
        self._watch = LinkWatch(self._server, self._run, events)

        leave_requests = LeaveRequests(self._run)
        end: act.EndOfEpoch | None = None
        while not isinstance(end, act.End):
            coordinator = self._begin_epoch(after=end)
            with (
                open_tape(self._run, self._spec) as tape,
                ThreadPoolExecutor(1, "checkpoint") as publisher,
                polling(self._run.path, leave_requests.read) as read_requests,
            ):
                self._leave_desk = LeaveDesk(leave_requests, read_requests)
                end = self._coordinate(coordinator, tape, publisher)

        figures = global_model.closing_figures(coordinator, self._layout, lambda: self._model_hash(coordinator))
        for connection in coordinator.shards.connected:
            self._server.send(connection, m.Exit(failed=False, reason=f"the run {end.state}: {end.reason}"))
        self._inbox.close()
        self._server.close(grace_seconds=2)
        self._watch.record_traffic()
        leadership.confirm()
        end_run(self._run, self._spec, events, end, **figures)
        return end

    def _begin_epoch(self, after: act.RollBack | act.NextEpoch | None) -> Coordinator:
        """Returns the coordinator of a new epoch. `after` is how this process's previous epoch ended, if it had one."""
        leadership = self._leadership
        began = time.monotonic()
        if isinstance(after, act.RollBack):
            leadership.confirm()
            self._recovery.roll_back(after, leadership.epoch)
        if after:
            leadership.begin_next_epoch()

        damage = after.damage if isinstance(after, act.NextEpoch) else None
        start = self._recovery.starting_point_for_shards(damage)
        restored = global_model.restored_state(self._checkpoints, start, self._layout, self._spec.data.block_size)
        coordinator = COORDINATORS[self._spec.method.name](
            self._settings, leadership.epoch, restored, time.monotonic(), self._bounds, len(self._portions)
        )

        if leadership.predecessor:
            silent_seconds = clock.now() - leadership.predecessor.renewed
            coordinator.recoveries.syncer_replaced(began - silent_seconds, launched=self._started_at, now=began)
        elif isinstance(after, act.NextEpoch) and after.lost_shard:
            name, last_seen = after.lost_shard
            coordinator.recoveries.syncer_replaced(last_seen, launched=began, now=began, lost=name)
        return coordinator

    def _coordinate(self, coordinator: Coordinator, tape: TapeWriter, publisher: ThreadPoolExecutor) -> act.EndOfEpoch:
        """Feeds the coordinator its events and carries out its actions, and returns the action that ends the epoch."""
        protocol: Any = coordinator if self._spec.shards else CoordinatorWithShard(coordinator, self._shard)
        poll_due = 0.0
        while True:
            arrived = self._inbox.take(min(POLL_SECONDS, coordinator.deadline - time.monotonic()))
            self._leadership.check()
            happened = [item.result() if isinstance(item, Future) else item for item in arrived]

            # A request to stop is looked for before any departure is handled, because an island that leaves when the
            # whole run is being stopped is no fault.
            now = time.monotonic()
            if now >= poll_due or any(map(_is_departure, happened)):
                poll_due = now + POLL_SECONDS
                happened = [*self._leave_desk.take_new(), *happened]
                stop = self._stop_requested()
                if stop:
                    happened.insert(0, stop)
            self._watch.tick(now)

            actions: list[SyncerAction] = protocol.handle(happened, now)
            self._write_tape(tape, happened, actions, coordinator.membership.members)
            for action in actions:
                if isinstance(action, act.EndOfEpoch):
                    return action
                if isinstance(action, act.FinishCheckpoint):
                    publisher.submit(tape.flush)
                    publisher.submit(self._publish, action).add_done_callback(self._inbox.put)
                else:
                    self._carry_out(action)

    def _carry_out(self, action: SyncerAction) -> None:
        match action:
            case act.Send(connection, m.Update() | m.Copy() as message) if len(message.payload):
                self._links.send(connection, message)
            case act.Send(connection, message):
                self._server.send(connection, message)
            case act.Disconnect(connection):
                self._server.disconnect(connection)
                self._links.forget(connection)
            case act.Record(event, fields):
                self._events.record(event, **fields)
            case act.CountReplacement():
                with contextlib.suppress(StorageError):
                    self._recovery.count_replacement()
            case act.NoteEvaluation(tokens):
                with contextlib.suppress(StorageError):
                    self._recovery.note_evaluation(tokens)
            case act.AnswerLeave():
                self._events.flush()  # whoever has the answer then finds the island's last event
                self._leave_desk.answer(action)
            case _ if isinstance(action, Job):
                self._work.start(action, then=self._inbox.put)

    def _publish(self, saved: act.FinishCheckpoint) -> act.Checkpointed:
        return global_model.publish(saved, self._portions, self._checkpoints, self._spec.checkpoint, self._leadership)

    def _write_tape(
        self, tape: TapeWriter, happened: list[SyncerEvent], actions: list[SyncerAction], connections: Collection[int]
    ) -> None:
        """Writes the new lines of the tape, and sends the islands those that they should hold until they are stored.

        Call it before any action is carried out, so that no island has a round's result without its line.
        """
        for event in happened:
            if isinstance(event, act.Received) and isinstance(event.message, m.TapeLine):
                tape.take_over(event.message)
        new_lines = [(action.event, action.fields) for action in actions if isinstance(action, act.WriteTape)]
        for line in tape.write(new_lines):
            for connection in connections:
                self._server.send(connection, line, more=True)

    def _model_hash(self, coordinator: Coordinator) -> str | None:
        """Returns the hash of the final model, or None with a warning if a shard does not send its rows in time."""
        if not self._spec.shards:
            return global_model.hash_of_only_shard(self._shard, self._portions[0])

        def renew_lease() -> None:
            self._leadership.check()
            self._stop_requested()

        connections = [shard.connection for shard in coordinator.shards.in_order]
        reader = ModelReader(self._server, self._inbox, connections, self._spec.failure.heartbeat_seconds, renew_lease)
        try:
            return global_model.hash_of_shards(self._portions, reader.next_chunk)
        except TimeoutError as error:
            self._events.record("warning", message=f"the summary has no model_hash: {error}")
            return None


def _is_departure(event: SyncerEvent) -> bool:
    """Returns whether the event is a connection's end, or an island's `Goodbye`."""
    return isinstance(event, act.Closed) or (isinstance(event, act.Received) and isinstance(event.message, m.Goodbye))
