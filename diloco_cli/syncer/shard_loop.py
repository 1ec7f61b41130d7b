"""Drives a shard that has a process of its own. It serves one coordinator after another, and keeps its rows."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from diloco_cli.algorithm.fragments import Layout, Values
from diloco_cli.algorithm.payloads import Payloads
from diloco_cli.errors import DilocoError, StorageError
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.actions import LinkTimed, RowsReceived, Send
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.protocol.shard import messages as sm
from diloco_cli.protocol.shard.jobs import JobDone, LoadJob, MergeJob, SaveJob
from diloco_cli.protocol.shard.shard import SyncerShard
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import shard_name
from diloco_cli.store.checkpointing.checkpoints import Checkpoints
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.history.events import EventWriter
from diloco_cli.syncer.global_model import model_chunks
from diloco_cli.syncer.link_watch import POLL_SECONDS, LinkWatch
from diloco_cli.syncer.shard_work import ShardWork
from diloco_cli.transport.call import Dialling, Target
from diloco_cli.transport.client import Arrived, Link, Opened, Outage
from diloco_cli.transport.connection import Connection
from diloco_cli.transport.inbox import Inbox
from diloco_cli.transport.security import Security
from diloco_cli.transport.shard_links import ShardLinks
from diloco_cli.transport.sizes import Sizes


class ShardServer(contextlib.AbstractContextManager["ShardServer"]):
    """A shard's process. It listens for the islands' hosts, and dials the coordinator."""

    def __init__(self, run: RunDirectory, spec: RunSpec, index: int, security: Security, events: EventWriter) -> None:
        self._run = run
        self._spec = spec
        self._name = shard_name(index)
        self._security = security
        self._events = events

        whole = Payloads.of(spec, Layout.of(spec.weights(), spec.method.fragments))
        self._payloads = whole.by_shard(len(spec.shards))[index]
        self._work = ShardWork(spec, Checkpoints(run.checkpoints), self._payloads, index)
        self._work.merger.warm_up()

        self._inbox = Inbox[Any](Sizes.of(self._payloads).backlog)
        network = spec.network.of_shard(index)
        self._links = ShardLinks(self._payloads, self._inbox, network, security, spec.failure.heartbeat_seconds)
        self._watch = LinkWatch(self._links.server, run, events)
        address = self._links.server.address
        settings = ProtocolSettings(spec)
        self._shard = SyncerShard(settings, index, events.incarnation, address)

        # The connection to the coordinator carries only headers.
        self._no_payloads = Sizes(spec.method.fragments, contribution=0, update=0, exact=0)
        self._coordinator = Connection[Any].none(self._no_payloads)
        self._model: Iterator[Values] = iter(())  # the chunks that the coordinator has yet to read
        first_timeout = spec.failure.startup_seconds + settings.queue_seconds
        self._outage = Outage(self._name, first_timeout, spec.failure.outage_seconds)
        events.record("shard_started", shard=self._name, pid=os.getpid(), address=address)

    def __exit__(self, *_: object) -> None:
        self._inbox.close()
        self._links.server.close(grace_seconds=0)

    def serve(self, find_coordinator: Callable[[], Target | None], check_in: Callable[[], None]) -> None:
        """Serves whichever coordinator is in charge, until the run has ended. Calls `check_in` after every wait."""
        dialling = Dialling(self._spec.network, self._security, self._spec.failure.heartbeat_seconds)
        with Link(find_coordinator, dialling, self._no_payloads, accepted=sm.ToShard, inbox=self._inbox):
            while True:
                events = self._inbox.take(POLL_SECONDS)
                check_in()
                self._watch.tick(time.monotonic())
                for event in events:
                    if isinstance(event, Arrived) and isinstance(event.message, m.Exit):
                        self._raise_if_failed(event.message)
                        return
                    self._take(event.result() if isinstance(event, Future) else event)
                if self._outage.is_ongoing and self._has_run_ended():
                    return
                self._outage.check()

    def _take(self, event: object) -> None:
        """Acts on an event from the coordinator's connection, from an island's, or from a finished job."""
        self._outage.follow(event)
        match event:
            case Opened(_, connection):
                self._coordinator = connection
                self._links.forget()
                self._model = model_chunks(self._shard, self._payloads.portion)
                connection.send(self._shard.connect())
            case Arrived(_, sm.ReadModel()):
                chunk = next(self._model, None)
                if chunk is not None:
                    self._coordinator.send(sm.ModelChunk(chunk.tobytes()))
            case Arrived(_, order):
                if isinstance(order, sm.Forget):
                    self._links.forget(order.connection)
                self._tell_shard(order)
            case RowsReceived() | JobDone():
                self._tell_shard(event)
            case LinkTimed(island, times):
                self._coordinator.send(sm.LinkReport(island, times.upload, times.download))

    def _tell_shard(self, event: sm.Order | RowsReceived | JobDone) -> None:
        """Hands the state machine an event, and carries out what it returns."""
        for output in self._shard.handle(event):
            match output:
                case Send(island, m.Update() | m.Copy() as message):
                    self._links.send(island, message)
                case SaveJob():
                    self._watch.record_traffic()
                    self._work.start(output, then=self._saved)
                case MergeJob() | LoadJob():
                    self._work.start(output, then=self._inbox.put)
                case m.Message():
                    self._coordinator.send(output)

    def _saved(self, done: Future[JobDone]) -> None:
        """Passes a finished save on to the loop, once the events so far are written."""
        self._events.flush()  # the summary follows the last checkpoint, and must count every byte
        self._inbox.put(done)

    def _raise_if_failed(self, dismissal: m.Exit) -> None:
        if dismissal.failed:
            raise DilocoError(f"The syncer dismissed {self._name}: {dismissal.reason}.")

    def _has_run_ended(self) -> bool:
        with contextlib.suppress(StorageError):
            return bool(self._run.read_summary())
        return False
