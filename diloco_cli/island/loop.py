"""The island's loop: exchange at each step boundary, then step, evaluate or wait."""

import contextlib
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future

from msgspec.structs import replace

from diloco_cli.errors import DilocoError, StorageError
from diloco_cli.island.anchors import Anchors
from diloco_cli.island.host_rows import HostRows
from diloco_cli.island.model import Checksum, IslandModel, Reply
from diloco_cli.island.syncer_link import SyncerLink
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.messages import HostShare, Timing
from diloco_cli.protocol.methods import PARTICIPANTS
from diloco_cli.protocol.participant import tasks
from diloco_cli.protocol.participant.identity import identity
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import IslandSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.history.events import EventWriter
from diloco_cli.train.timing import HostTiming
from diloco_cli.train.trainer import Trainer
from diloco_cli.transport.client import Arrived, Dropped, LinkEvent, Opened, Outage
from diloco_cli.transport.connection import Connection

_NOTABLE_WAIT_SECONDS = 0.5


class Island:
    """Runs on the island's first host, and is the `Surroundings` of its model."""

    def __init__(
        self,
        run: RunDirectory,
        spec: RunSpec,
        island: IslandSpec,
        trainer: Trainer,
        anchors: Anchors,
        rows: HostRows,
        events: EventWriter,
        started_at: float,
    ) -> None:
        self._run = run
        self._spec = spec
        self._name = island.name
        self._events = events
        self._started_at = started_at
        self._trainer = trainer
        self._hosts = trainer.hosts
        self._rows = rows
        hello = identity(spec, island, events.incarnation, self._hosts.names, anchors.payloads.contribution.size)
        hello = replace(hello, saved_anchors=rows.find_saved(), reads_checkpoints=not run.scratch)
        checksums = [anchors.checksum(fragment) for fragment in range(anchors.layout.count)]
        self._protocol = PARTICIPANTS[spec.method.name](ProtocolSettings(spec), hello, checksums)
        self._model = IslandModel(island.name, trainer, anchors, self._protocol, surroundings=self)
        self._is_disturbed = True  # the next step's time says little, after a compile, a save or an evaluation
        self._last_step = self._last_pause = self._last_note = time.monotonic()
        self._outage = Outage(island.name, spec.failure.startup_seconds, spec.failure.outage_seconds)

    def train(self, link: SyncerLink) -> m.Exit | None:
        """Returns why the syncer has let the island go, or None if it has left by itself."""
        with link as self._link:
            timeout = 0.0
            while not self._hosts.must_leave:
                arrived = self._link.poll(timeout)
                boundary = time.monotonic()
                self._exchange(arrived)
                dismissal = self._model.dismissal
                if dismissal and dismissal.failed:
                    raise DilocoError(f"The syncer dismissed {self._name}: {dismissal.reason}.")
                if dismissal or (timeout and self._outage.is_ongoing and self._has_run_ended()):
                    self._trainer.follow_profile(None)
                    return dismissal or m.Exit(False, "the run has ended")
                timeout = 0.0
                if self._model.is_evaluating:
                    self._model.evaluate_next_batch()
                    self._is_disturbed = True
                    self._report_pause("evaluating")
                elif obstacle := self._protocol.obstacle():
                    self._wait(obstacle)
                    timeout = min(_NOTABLE_WAIT_SECONDS, self._spec.failure.heartbeat_seconds / 4)
                else:
                    self._step(boundary)
            self._say_goodbye()
            self._trainer.follow_profile(None)
            return None

    def _exchange(self, arrived: Iterable[LinkEvent]) -> None:
        self._model.verify_anchors()  # a step late, so that no step waits for a checksum
        for event in arrived:
            self._outage.follow(event)
            match event:
                case Opened(number, connection):
                    connection.send(self._protocol.connect(number, age=time.monotonic() - self._started_at))
                case Arrived(number, message):
                    self._model.carry_out(self._protocol.receive(number, message))
        self._model.carry_out(self._protocol.answer(unsent=self._rows.unsent))
        if not self._rows.is_about_to_send:
            self._connection.flush()

    @property
    def _connection(self) -> Connection[m.ToIsland]:
        return self._link.connection

    def _step(self, boundary: float) -> None:
        is_traced = self._trainer.follow_profile(self._protocol.step + 1)
        is_disturbed = self._is_disturbed or self._trainer.is_saving or is_traced
        planned = self._protocol.begin_step(self._trainer.injected.corruption)
        step = self._trainer.step(planned.positions, planned.upcoming, planned.rate, boundary, planned.corruption)
        self._is_disturbed = False
        self._last_step = time.monotonic()
        timing = _slowest_hosts(self._hosts.timings, is_disturbed)
        reports = self._protocol.end_step(step["seconds"], step, timing)
        self.record("step", step=self._protocol.step, **step)
        self._model.carry_out(reports)

    def _wait(self, obstacle: str) -> None:
        self._outage.check()
        self._hosts.pause()
        self._report_pause("waiting", reason=obstacle)

    def _report_pause(self, event: str, **fields: object) -> None:
        """To the syncer and in the events. From this thread, unlike heartbeats: a stuck loop must fall silent."""
        now = time.monotonic()
        often = self._spec.failure.heartbeat_seconds / 4
        if now - max(self._last_step, self._last_pause) < min(_NOTABLE_WAIT_SECONDS, often):
            return
        self._last_pause = now
        self._connection.send(m.Paused())
        if self._last_note <= self._last_step or now - self._last_note >= often:
            self._last_note = now
            self.record(event, **fields)

    def _say_goodbye(self) -> None:
        self._connection.send(m.Goodbye())
        self._connection.close()
        deadline = time.monotonic() + 2
        while not self._outage.is_ongoing and (left := deadline - time.monotonic()) > 0:
            if any(isinstance(event, Dropped) for event in self._link.poll(left)):
                return

    def _has_run_ended(self) -> bool:
        """A directory that is seen through the syncer is out of reach with it."""
        with contextlib.suppress(StorageError):
            return not self._run.scratch and bool(self._run.read_summary())
        return False

    # The model's surroundings

    def send(self, message: m.ToSyncer) -> None:
        self._connection.send(message, more=True)

    def reply_later(self) -> Reply:
        return self._connection.send

    def contribute(self, header: m.Contribution) -> None:
        self._link.contribute(header)

    def upload(self, header: m.Copy) -> None:
        self._link.upload(header)

    def resend(self, saved: m.SavedOptimizer, in_flight: Sequence[m.Contribution]) -> None:
        self._link.resend(saved, in_flight)

    def overwrite(self, task: tasks.Overwrite) -> Checksum:
        return self._rows.overwrite(task)

    def reload(self, fragment: int) -> Checksum:
        return self._rows.reload(fragment)

    def read_checkpoint(self, order: m.ReadCheckpoint) -> None:
        self._link.read_checkpoint(order)

    def finish_save(self) -> None:
        self._events.flush()  # the summary follows the last checkpoint, and must count every step
        if self._run.scratch:
            self._trainer.checkpoints.prune_unpublished(self._spec.checkpoint.keep + 1)

    def when_saved(self, saving: Future[None], then: Callable[[Future[None]], None]) -> None:
        saving.add_done_callback(then)
        self._is_disturbed = True

    def record(self, event: str, **fields: object) -> None:
        self._events.record(event, island=self._name, **fields)


def _slowest_hosts(hosts: Sequence[HostTiming], is_disturbed: bool) -> Timing:
    data, compute, stalled, _ = (HostShare(max(each), each.index(max(each))) for each in zip(*hosts, strict=True))
    return Timing(data, compute, stalled, is_disturbed)
