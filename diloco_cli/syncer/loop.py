"""Drives the coordinator with real sockets, a real clock, the outer optimizer and the disk."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import msgspec
import numpy as np

from diloco_cli.algorithm.codecs import largest_magnitude
from diloco_cli.algorithm.fragments import Layout
from diloco_cli.errors import StorageError
from diloco_cli.protocol import actions as act
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.coordinator.coordinator import Coordinator
from diloco_cli.protocol.methods import COORDINATORS
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.spec.hardware import usable_cores
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.checkpointing.checkpoints import Checkpoints
from diloco_cli.store.checkpointing.recovery import Recovery
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.events import EventWriter
from diloco_cli.store.leader_lease import Leadership
from diloco_cli.store.location import Location
from diloco_cli.store.summary import end_run
from diloco_cli.store.tape import TapeWriter, open_tape
from diloco_cli.syncer.checkpoint_writer import CheckpointWriter
from diloco_cli.syncer.fused_kernel import checksum_of
from diloco_cli.syncer.global_model import closing_figures, restore
from diloco_cli.syncer.merger import Merger
from diloco_cli.transport.file_service import FileService
from diloco_cli.transport.framing import FramingError, Sizes
from diloco_cli.transport.inbox import Inbox
from diloco_cli.transport.security import Security
from diloco_cli.transport.server import Server

_POLL_SECONDS = 0.1  # how soon a request to stop is noticed
_PING_SECONDS = 0.5
_MAX_PINGS_PER_SECOND = 16  # over all islands
_POLLS_PER_TRAFFIC_EVENT = 20


class Syncer(contextlib.AbstractContextManager["Syncer"]):
    """Compiles and listens before it has a leader lease, so that it can serve the moment that it gets one."""

    def __init__(
        self, run: RunDirectory, spec: RunSpec, security: Security, started_at: float, tokens: Sequence[Location] = ()
    ) -> None:
        """`tokens` are the folders of prepared data, for islands that have none."""
        self._run, self._spec, self._started_at = run, spec, started_at
        self._checkpoints = Checkpoints(run.checkpoints)
        self._layout = Layout.of(spec.weights(), spec.method.fragments)
        self._merger = Merger(self._layout, spec, usable_cores())
        self._sizes = Sizes.of(self._layout, self._merger.payloads)
        self._merger.warm_up()
        self._inbox = Inbox[act.Event | Future[act.Merged] | Future[act.Checkpointed]](self._sizes.backlog)
        file_service = FileService(run.path, tokens)
        self._server = Server(
            spec.network, security, self._sizes, spec.failure.heartbeat_seconds, self._deliver, file_service
        )
        self._traffic_seconds = _POLLS_PER_TRAFFIC_EVENT * run.path.poll_seconds
        self.address = self._server.address

    def __exit__(self, *_: object) -> None:
        self._inbox.close()
        self._server.close(grace_seconds=0)

    def serve(
        self, leadership: Leadership, events: EventWriter, stop_requested: Callable[[], act.Stop | None]
    ) -> act.End:
        """Runs the protocol to its end."""
        events.record("syncer_started", pid=os.getpid(), epoch=leadership.epoch, address=self.address)
        recovery = Recovery(self._run, events.record)
        while True:
            coordinator = self._begin_epoch(leadership, recovery)
            with open_tape(self._run, self._spec) as tape:
                end = self._coordinate(coordinator, leadership, recovery, events, tape, stop_requested)
            if isinstance(end, act.End):
                break
            leadership.confirm()
            recovery.roll_back(end, leadership.epoch)
            self._merger.forget()
            leadership.begin_next_epoch()
        self._inbox.close()
        self._server.close(grace_seconds=2)
        self._record_traffic(events)
        figures = closing_figures(coordinator, self._layout)
        leadership.confirm()
        end_run(self._run, self._spec, events, end, **figures)
        return end

    def _begin_epoch(self, leadership: Leadership, recovery: Recovery) -> Coordinator:
        acquired, restored = time.monotonic(), restore(self._checkpoints, recovery.starting_point(), self._merger)
        coordinator = COORDINATORS[self._spec.method.name](
            ProtocolSettings(self._spec), leadership.epoch, restored, acquired, self._sizes.copies_in_transit
        )
        if leadership.predecessor:
            last_seen = acquired - (time.time() - leadership.predecessor.renewed)
            coordinator.recoveries.syncer_replaced(last_seen, self._started_at, acquired)
        return coordinator

    def _coordinate(
        self,
        coordinator: Coordinator,
        leadership: Leadership,
        recovery: Recovery,
        events: EventWriter,
        tape: TapeWriter,
        stop_requested: Callable[[], act.Stop | None],
    ) -> act.End | act.RollBack:
        settings, current = self._spec.checkpoint, coordinator.replication.fragments.__getitem__
        writer = CheckpointWriter(self._checkpoints, settings, self._layout, self._merger, current, leadership)
        merge_thread = ThreadPoolExecutor(1, "merger")

        def merge(job: act.Merge) -> act.Merged:
            writer.wait_for_memory()
            return self._merger.step(job)

        poll_due = ping_due = traffic_due = 0.0
        while True:
            arrived = self._inbox.take(min(_POLL_SECONDS, coordinator.deadline - time.monotonic()))
            leadership.check()
            happened = [each.result() if isinstance(each, Future) else each for each in arrived]
            # An island that leaves because the whole run is being stopped is no fault.
            if (now := time.monotonic()) >= poll_due or any(map(_is_departure, happened)):
                poll_due = now + _POLL_SECONDS
                happened[:0] = filter(None, [stop_requested()])
            if now >= ping_due:
                ping_due = now + max(_PING_SECONDS, len(coordinator.membership.members) / _MAX_PINGS_PER_SECOND)
                self._server.ping()
            if now >= traffic_due:
                traffic_due = now + self._traffic_seconds
                self._record_traffic(events)
            actions = coordinator.handle(happened, now)
            self._write_tape(tape, happened, actions, coordinator.membership.members)
            for action in actions:
                match action:
                    case act.Send(connection, message):
                        self._server.send(connection, message)
                    case act.Disconnect(connection):
                        self._server.disconnect(connection)
                    case act.Merge():
                        merge_thread.submit(merge, action).add_done_callback(self._inbox.put)
                    case act.BeginCheckpoint():
                        writer.begin(action)
                    case act.FinishCheckpoint():
                        writer.finish(action, first=tape.flush).add_done_callback(self._inbox.put)
                    case act.Record(event, fields):
                        events.record(event, **fields)
                    case act.CountReplacement():
                        with contextlib.suppress(StorageError):
                            recovery.count_replacement()
                    case act.End() | act.RollBack():
                        return action

    def _write_tape(
        self, tape: TapeWriter, happened: list[act.Event], actions: list[act.Action], connections: Collection[int]
    ) -> None:
        """Before any action is carried out, so that no island has a round's result without its line."""
        for event in happened:
            if isinstance(event, act.Received) and isinstance(event.message, m.TapeLine):
                tape.take_over(event.message)
        for line in tape.write((each.event, each.fields) for each in actions if isinstance(each, act.WriteTape)):
            for connection in connections:
                self._server.send(connection, line)

    def _deliver(self, event: act.Received | act.LinkTimed | act.Closed) -> None:
        """The coordinator never looks inside a payload, so what headers claim is checked here."""
        match event:
            case act.Closed() | act.LinkTimed():
                self._inbox.put(event)
                return
            case act.Received(connection, m.Contribution() as contribution) if contribution.steps:
                peak = np.maximum(contribution.peak, self._merger.payloads.contribution.peak(contribution.payload))
                event = act.Received(connection, msgspec.structs.replace(contribution, peak=float(peak)))
            case act.Received(_, m.Copy(fragment, revision, None, payload)):
                if not math.isfinite(largest_magnitude(np.frombuffer(payload, np.uint32))):
                    raise FramingError(f"a copy of fragment {fragment} that is not finite")
                if checksum_of(payload) != revision.checksum:
                    raise FramingError(f"a copy of fragment {fragment} that does not match its checksum")
        self._inbox.put(event, self._sizes.weight(event.message))

    def _record_traffic(self, events: EventWriter) -> None:
        for traffic in self._server.new_traffic():
            events.record("traffic", **traffic._asdict())


def _is_departure(event: act.Event) -> bool:
    return isinstance(event, act.Closed) or (isinstance(event, act.Received) and isinstance(event.message, m.Goodbye))
