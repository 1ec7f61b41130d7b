"""Drives the coordinator with real sockets, a real clock, the outer optimizer and the disk."""

import contextlib
import math
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import msgspec
import numpy as np

from diloco_cli.algorithm.codecs import CODECS
from diloco_cli.algorithm.fragments import Layout
from diloco_cli.protocol import actions as fx
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.coordinator.coordinator import Coordinator
from diloco_cli.protocol.settings import Rules
from diloco_cli.protocol.state import Inheritance
from diloco_cli.spec.abstract_model import Blueprint
from diloco_cli.spec.hardware import usable_cores
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.checkpoints import Checkpoints, model_hash
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.events import EventWriter
from diloco_cli.store.leader_lease import Tenure
from diloco_cli.store.tape import open_tape
from diloco_cli.syncer.checkpoint_writer import Saver
from diloco_cli.syncer.merger import OuterOptimizer, as_values
from diloco_cli.transport.file_service import Desk
from diloco_cli.transport.framing import Inbox, Sizes, WireError
from diloco_cli.transport.security import Security
from diloco_cli.transport.server import Server

_POLL_SECONDS = 0.1  # how soon a request to stop is noticed
_PING_SECONDS = 0.5
_MAX_PINGS_PER_SECOND = 16  # over all islands
_POLLS_PER_TRAFFIC_EVENT = 20


class Syncer(contextlib.AbstractContextManager["Syncer"]):
    """Compiles and listens before it has a claim, so that it can serve the moment that it gets one."""

    def __init__(self, run: RunDirectory, spec: RunSpec, security: Security, born: float) -> None:
        self._run, self._spec, self._born = run, spec, born
        self._checkpoints = Checkpoints(run.checkpoints)
        weights = Blueprint(spec.model.architecture(), spec.train.compute_dtype).weights
        self._layout = Layout.of(weights, spec.method.fragments)
        self._codec = CODECS[spec.compression.codec]
        self._sizes = Sizes.of(self._layout, self._codec)
        self._outer = OuterOptimizer(self._layout, spec.method, self._codec, usable_cores())
        self._outer.warm_up()
        self._inbox = Inbox[fx.Event | Future[fx.Merged] | Future[fx.Checkpointed]](self._sizes.backlog)
        desk = Desk(run.path, spec.data.prepared)
        self._server = Server(spec.network, security, self._sizes, spec.failure.heartbeat_seconds, self._deliver, desk)
        self._traffic_seconds = _POLLS_PER_TRAFFIC_EVENT * run.path.poll_seconds
        self.address = self._server.address

    def __exit__(self, *_: object) -> None:
        self._inbox.close()
        self._server.close(grace_seconds=0)

    def serve(self, tenure: Tenure, events: EventWriter, stop_requested: Callable[[], fx.Stop | None]) -> fx.End:
        """Runs the protocol to its end."""
        events.record("syncer_started", pid=os.getpid(), epoch=tenure.epoch, address=self.address)
        claimed = time.monotonic()
        coordinator = Coordinator(
            Rules.of(self._spec), tenure.epoch, self._inherit(), claimed, self._sizes.copies_in_transit
        )
        if tenure.predecessor:
            last_seen = claimed - (time.time() - tenure.predecessor.renewed)
            coordinator.recoveries.syncer_replaced(last_seen, self._born, claimed)
        with open_tape(self._run, self._spec) as tape:
            end = self._coordinate(coordinator, tenure, events, tape, stop_requested)
        self._inbox.close()
        self._server.close(grace_seconds=2)
        self._record_traffic(events)
        copies = coordinator.copies.snapshot() if coordinator.copies.complete else ()
        layout, fragments = self._layout, [as_values(copy.payload) for copy in copies]
        digest = model_hash({each.name: layout.pieces(each, fragments) for each in layout.tensors}) if copies else None
        tenure.confirm()
        events.record(
            "run_end",
            state=end.state,
            reason=end.reason,
            parameters=sum(self._layout.parameters),
            model_hash=digest,
            repeated_tokens=coordinator.repeated_tokens,
        )
        return end

    def _inherit(self) -> Inheritance:
        if not (complete := self._checkpoints.complete()):
            return Inheritance()
        name, manifest = complete.popitem()
        if (manifest.tensors, len(manifest.stamps)) != (self._layout.tensors, self._layout.count):
            raise self._checkpoints.damaged(name, "it is of another model")
        fragments = {}
        for index, state in enumerate(self._checkpoints.load_fragments(name, manifest)):
            fragments[index] = copy = m.Copy(index, manifest.stamps[index], payload=state.values.data.cast("B"))
            if self._outer.checksum(copy.payload) != copy.stamp.checksum:
                raise self._checkpoints.damaged(name, f"fragment {index} does not match its checksum")
            self._outer.momentum[index], self._outer.error[index] = state.momentum, state.error
        return Inheritance(name, manifest.memory, fragments, self._checkpoints.moments())

    def _coordinate(
        self,
        coordinator: Coordinator,
        tenure: Tenure,
        events: EventWriter,
        tape: EventWriter,
        stop_requested: Callable[[], fx.Stop | None],
    ) -> fx.End:
        keep, current = self._spec.checkpoint.keep, coordinator.copies.fragments.__getitem__
        saver = Saver(self._checkpoints, keep, self._layout, self._outer, current, tenure)
        merger = ThreadPoolExecutor(1, "outer")

        def merge(job: fx.Merge) -> fx.Merged:
            saver.make_way()
            return self._outer.step(job)

        poll_due = ping_due = traffic_due = 0.0
        while True:
            arrived = self._inbox.take(min(_POLL_SECONDS, coordinator.deadline - time.monotonic()))
            tenure.check()
            happened = [each.result() if isinstance(each, Future) else each for each in arrived]
            # An island that leaves because the whole run is being stopped is no fault.
            if (now := time.monotonic()) >= poll_due or any(map(_is_departure, happened)):
                poll_due = now + _POLL_SECONDS
                happened[:0] = filter(None, [stop_requested()])
            if now >= ping_due:
                ping_due = now + max(_PING_SECONDS, len(coordinator.roster.members) / _MAX_PINGS_PER_SECOND)
                self._server.ping()
            if now >= traffic_due:
                traffic_due = now + self._traffic_seconds
                self._record_traffic(events)
            actions = coordinator.handle(happened, now)
            tape.record_all((each.event, each.fields) for each in actions if isinstance(each, fx.Tape))
            for action in actions:
                match action:
                    case fx.Send(connection, message):
                        self._server.send(connection, message)
                    case fx.Disconnect(connection):
                        self._server.disconnect(connection)
                    case fx.Merge():
                        merger.submit(merge, action).add_done_callback(self._inbox.put)
                    case fx.BeginCheckpoint():
                        saver.begin(action)
                    case fx.FinishCheckpoint():
                        saver.finish(action).add_done_callback(self._inbox.put)
                    case fx.Record(event, fields):
                        events.record(event, **fields)
                    case fx.End():
                        return action

    def _deliver(self, event: fx.Received | fx.LinkTimed | fx.Closed) -> None:
        """The coordinator never looks inside a payload, so what headers claim is checked here."""
        match event:
            case fx.Closed() | fx.LinkTimed():
                self._inbox.put(event)
                return
            case fx.Received(connection, m.Contribution() as contribution) if contribution.steps:
                peak = np.maximum(contribution.peak, self._codec.peak(self._codec.view(contribution.payload)))
                event = fx.Received(connection, msgspec.structs.replace(contribution, peak=float(peak)))
            case fx.Received(_, m.Copy(fragment, stamp, None, payload)):
                if not math.isfinite(CODECS["none"].peak(CODECS["none"].view(payload))):
                    raise WireError(f"a copy of fragment {fragment} that is not finite")
                if self._outer.checksum(payload) != stamp.checksum:
                    raise WireError(f"a copy of fragment {fragment} that does not match its checksum")
        self._inbox.put(event, self._sizes.weight(event.message))

    def _record_traffic(self, events: EventWriter) -> None:
        for traffic in self._server.new_traffic():
            events.record("traffic", **traffic._asdict())


def _is_departure(event: fx.Event) -> bool:
    return isinstance(event, fx.Closed) or (isinstance(event, fx.Received) and isinstance(event.message, m.Goodbye))
