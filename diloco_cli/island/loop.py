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
_GOODBYE_SECONDS = 2


class Island:
    """The loop that runs on the island's first host. It is the `Surroundings` of its model."""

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
        now = time.monotonic()
        self._last_step = now
        self._last_pause_sent = now
        self._last_pause_recorded = now
        self._outage = Outage(island.name, spec.failure.startup_seconds, spec.failure.outage_seconds)

    def train(self, link: SyncerLink) -> m.Exit | None:
        """Trains, and returns why the syncer has let the island go, or None if the island has left by itself."""
        with link as self._link:
            timeout = 0.0  # above zero only while the island cannot step
            while not self._hosts.must_leave:
                arrived = self._link.poll(timeout)
                boundary = time.monotonic()
                self._exchange(arrived)

                dismissal = self._model.dismissal
                if dismissal and dismissal.failed:
                    raise DilocoError(f"The syncer dismissed {self._name}: {dismissal.reason}.")
                is_waiting_for_syncer = timeout > 0 and self._outage.is_ongoing
                if dismissal or (is_waiting_for_syncer and self._has_run_ended()):
                    self._trainer.follow_profile(None)
                    return dismissal or m.Exit(failed=False, reason="the run has ended")

                timeout = self._take_turn(boundary)
            self._say_goodbye()
            self._trainer.follow_profile(None)
            return None

    def _take_turn(self, boundary: float) -> float:
        """Evaluates a batch, waits or takes a step. Returns how long the loop may then wait for messages."""
        if self._model.is_evaluating:
            self._model.evaluate_next_batch()
            self._is_disturbed = True
            self._report_pause("evaluating")
            return 0.0
        obstacle = self._protocol.obstacle()
        if obstacle:
            self._wait(obstacle)
            return min(_NOTABLE_WAIT_SECONDS, self._spec.failure.heartbeat_seconds / 4)
        self._step(boundary)
        return 0.0

    def _exchange(self, arrived: Iterable[LinkEvent]) -> None:
        """Hands the participant what has arrived since the last boundary, and carries out its answers."""
        self._model.verify_anchors()  # a step late, so that no step waits for a checksum
        for event in arrived:
            self._outage.follow(event)
            match event:
                case Opened(number, connection):
                    connection.send(self._protocol.connect(number, age=time.monotonic() - self._started_at))
                case Arrived(number, message):
                    self._model.carry_out(self._protocol.receive(number, message))
        self._model.carry_out(self._protocol.answer(unsent=self._rows.unsent))
        self._trainer.order.expect(self._protocol.leased)
        if not self._rows.is_about_to_send:
            self._connection.flush()

    @property
    def _connection(self) -> Connection[m.ToIsland]:
        return self._link.connection

    def _step(self, boundary: float) -> None:
        """Takes the step that the participant plans, and reports it. `boundary` is the time at which the turn began."""
        is_traced = self._trainer.follow_profile(self._protocol.step + 1)
        is_disturbed = self._is_disturbed or self._trainer.is_saving or is_traced
        planned = self._protocol.begin_step(self._trainer.injected.corruption)
        metrics = self._trainer.step(planned.positions, planned.upcoming, planned.rate, boundary, planned.corruption)
        self._is_disturbed = False
        self._last_step = time.monotonic()
        timing = _slowest_hosts(self._hosts.timings, is_disturbed)
        reports = self._protocol.end_step(metrics["seconds"], metrics, timing)
        self.record("step", step=self._protocol.step, **metrics)
        self._model.carry_out(reports)

    def _wait(self, obstacle: str) -> None:
        """Spends a turn without a step, and raises if the syncer has been out of reach for too long."""
        self._outage.check()
        self._hosts.pause()
        self._report_pause("waiting", reason=obstacle)

    def _report_pause(self, event: str, **fields: object) -> None:
        """Tells the syncer, and less often the events, that the island is alive although it takes no steps.

        Unlike a heartbeat, this comes from the step thread, since a stuck loop must fall silent.
        """
        now = time.monotonic()
        interval = self._spec.failure.heartbeat_seconds / 4
        silent_seconds = now - max(self._last_step, self._last_pause_sent)
        if silent_seconds < min(_NOTABLE_WAIT_SECONDS, interval):
            return
        self._last_pause_sent = now
        self._connection.send(m.Paused())

        is_new_pause = self._last_pause_recorded <= self._last_step
        if is_new_pause or now - self._last_pause_recorded >= interval:
            self._last_pause_recorded = now
            self.record(event, **fields)

    def _say_goodbye(self) -> None:
        """Tells the syncer that the island leaves, and waits briefly for the connection to end."""
        self._connection.send(m.Goodbye())
        self._connection.close()
        deadline = time.monotonic() + _GOODBYE_SECONDS
        while not self._outage.is_ongoing:
            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0:
                return
            if any(isinstance(event, Dropped) for event in self._link.poll(seconds_left)):
                return

    def _has_run_ended(self) -> bool:
        """Returns whether the run's directory has a summary.

        A directory that is seen through the syncer is out of reach whenever the syncer is, so it is not asked.
        """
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
    """Returns, for each part of a step, the longest time that any host took and which host that was."""

    def slowest(seconds_by_host: list[float]) -> HostShare:
        longest = max(seconds_by_host)
        return HostShare(longest, seconds_by_host.index(longest))

    return Timing(
        data=slowest([host.data_seconds for host in hosts]),
        compute=slowest([host.compute_seconds for host in hosts]),
        stalled=slowest([host.stalled_seconds for host in hosts]),
        is_disturbed=is_disturbed,
    )
