"""Drives the coordinator with real sockets, a real clock and the outer optimizer."""

import math
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import msgspec
import numpy as np

from diloco_cli.spec.blueprint import Blueprint
from diloco_cli.spec.run import RunSpec
from diloco_cli.store import checkpoints
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.events import EventWriter
from diloco_cli.sync import effects as fx
from diloco_cli.sync import messages as m
from diloco_cli.sync.codecs import CODECS
from diloco_cli.sync.coordinator import Coordinator
from diloco_cli.sync.layout import Layout
from diloco_cli.sync.rules import Rules
from diloco_cli.syncer.outer import OuterOptimizer, as_values
from diloco_cli.transport.queues import Inbox
from diloco_cli.transport.server import Server
from diloco_cli.transport.wire import Sizes, WireError

_POLL_SECONDS = 0.1  # how soon a signal is noticed
_TRAFFIC_SECONDS = 1.0


class Syncer:
    def __init__(self, run: RunDirectory, spec: RunSpec, token: str, events: EventWriter) -> None:
        self._run, self._spec, self._events = run, spec, events
        weights = Blueprint(spec.model.architecture(), spec.train.compute_dtype).weights
        self._layout = Layout.of(weights, spec.method.fragments)
        self._codec = CODECS[spec.compression.codec]
        self._sizes = Sizes.of(self._layout, self._codec)
        self._outer = OuterOptimizer(self._layout, spec.method, self._codec, os.cpu_count() or 1)
        self._outer.warm_up()
        self._merger = ThreadPoolExecutor(1, "outer")
        self._inbox = Inbox[fx.Event | Future[fx.Merged]](self._sizes.backlog)
        self._coordinator = Coordinator(Rules.of(spec), epoch=1, now=time.monotonic())
        self._server = Server(token, self._sizes, spec.failure.heartbeat_seconds, self._deliver)

    def serve(self, stop_requested: Callable[[], fx.Stop | None]) -> fx.End:
        """Runs the protocol to its end, then saves the model."""
        self._run.publish_address(self._server.address)
        self._events.record("syncer_started", pid=os.getpid(), address=self._server.address)
        try:
            end = self._coordinate(stop_requested)
        finally:
            self._inbox.close()
            self._server.close(grace_seconds=2)
            self._merger.shutdown()
        self._record_traffic()
        self._events.record(
            "run_end",
            state=end.state,
            reason=end.reason,
            parameters=sum(self._layout.parameters),
            model_hash=self._save(),
            repeated_tokens=self._coordinator.repeated_tokens,
        )
        return end

    def _coordinate(self, stop_requested: Callable[[], fx.Stop | None]) -> fx.End:
        traffic_due = 0.0
        while True:
            arrived = self._inbox.take(min(_POLL_SECONDS, self._coordinator.deadline - time.monotonic()))
            events = [each.result() if isinstance(each, Future) else each for each in arrived]
            if stop := stop_requested():
                events.insert(0, stop)
            now = time.monotonic()
            for action in self._coordinator.handle(events, now):
                match action:
                    case fx.Send(connection, message):
                        self._server.send(connection, message)
                    case fx.Disconnect(connection):
                        self._server.disconnect(connection)
                    case fx.Merge():
                        self._merger.submit(self._outer.step, action).add_done_callback(self._inbox.put)
                    case fx.Record(event, fields):
                        self._events.record(event, **fields)
                    case fx.End():
                        return action
            if now >= traffic_due:
                self._record_traffic()
                traffic_due = now + _TRAFFIC_SECONDS

    def _deliver(self, event: fx.Received | fx.Closed) -> None:
        """The coordinator never looks inside a payload, so what headers claim is checked here."""
        match event:
            case fx.Closed():
                self._inbox.put(event)
                return
            case fx.Received(connection, m.Contribution() as contribution) if contribution.steps:
                peak = np.maximum(contribution.peak, self._codec.peak(self._codec.view(contribution.payload)))
                event = fx.Received(connection, msgspec.structs.replace(contribution, peak=float(peak)))
            case fx.Received(_, m.Copy(fragment, stamp, payload)):
                if not math.isfinite(CODECS["none"].peak(CODECS["none"].view(payload))):
                    raise WireError(f"a copy of fragment {fragment} that is not finite")
                if self._outer.checksum(payload) != stamp.checksum:
                    raise WireError(f"a copy of fragment {fragment} that does not match its checksum")
        self._inbox.put(event, self._sizes.weight(event.message))

    def _record_traffic(self) -> None:
        for island, up, down in self._server.new_traffic():
            self._events.record("traffic", island=island, bytes_up=up, bytes_down=down)

    def _save(self) -> str | None:
        """Returns the model's hash, or None if the run ended before the syncer had a model."""
        coordinator = self._coordinator
        if not coordinator.copies.complete:
            return None
        values = [as_values(coordinator.copies.fragments[index].payload) for index in range(self._layout.count)]
        state = checkpoints.SyncerState(values, self._outer.momentum, self._outer.error)
        rounds, tokens = coordinator.rounds.completed, coordinator.roster.tokens
        path = checkpoints.save(self._run.checkpoints, self._layout, state, rounds, tokens)
        self._events.record("checkpoint", name=path.name, rounds=rounds, tokens=tokens)
        return checkpoints.model_hash(self._layout, values)
