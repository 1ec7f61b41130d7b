"""The island's loop: exchange at each step boundary, then step, evaluate or wait."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future

from msgspec.structs import replace

from diloco_cli.data.eval_sets import EvalLoss
from diloco_cli.errors import DilocoError, InputError, StorageError
from diloco_cli.island.anchors import Anchors
from diloco_cli.island.host_rows import HostRows
from diloco_cli.island.syncer_link import SyncerLink
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.messages import HostShare, Timing
from diloco_cli.protocol.methods import PARTICIPANTS
from diloco_cli.protocol.participant import tasks
from diloco_cli.protocol.participant.identity import identity
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.protocol.state import IslandSnapshot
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
    """Runs on the island's first host."""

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
        self._anchors = anchors
        self._hosts = trainer.hosts
        self._rows = rows
        hello = identity(spec, island, events.incarnation, self._hosts.names, anchors.payloads.contribution.size)
        hello = replace(hello, saved_anchors=rows.find_saved(), reads_checkpoints=not run.scratch)
        checksums = [anchors.checksum(fragment) for fragment in range(anchors.layout.count)]
        self._protocol = PARTICIPANTS[spec.method.name](ProtocolSettings(spec), hello, checksums)
        self._unverified: dict[int, tuple[Callable[[], int], int]] = {}  # by fragment: its checksum, and the right one
        self._evaluation: Iterator[None] | None = None
        self._exit: m.Exit | None = None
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
                if self._exit and self._exit.failed:
                    raise DilocoError(f"The syncer dismissed {self._name}: {self._exit.reason}.")
                if self._exit or (timeout and self._outage.is_ongoing and self._has_run_ended()):
                    self._trainer.follow_profile(None)
                    return self._exit or m.Exit(False, "the run has ended")
                timeout = 0.0
                if self._evaluation:
                    next(self._evaluation, None)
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
        self._verify_anchors()
        for event in arrived:
            self._outage.follow(event)
            match event:
                case Opened(number, connection):
                    connection.send(self._protocol.connect(number, age=time.monotonic() - self._started_at))
                case Arrived(number, message):
                    self._carry_out(self._protocol.receive(number, message))
        self._carry_out(self._protocol.answer(unsent=self._rows.unsent))
        if not self._rows.is_about_to_send:
            self._connection.flush()

    @property
    def _connection(self) -> Connection[m.ToIsland]:
        return self._link.connection

    def _verify_anchors(self) -> None:
        """A step late, so that no step waits for a checksum, but before anything of that step can be sent."""
        unverified = self._unverified
        self._unverified = {}
        for fragment, (found, expected) in unverified.items():
            if found() != expected:
                self._carry_out(self._protocol.invalidate(fragment))

    def _carry_out(self, to_do: list[tasks.Task]) -> None:
        for task in to_do:
            match task:
                case m.Contribution(steps=steps) if steps:
                    self._link.contribute(task)
                case m.Copy():
                    self._upload(task)
                case tasks.Overwrite(fragment, revision=revision):
                    self._unverified[fragment] = self._rows.overwrite(task), revision.checksum
                case m.Reload(fragment, revision):
                    self._unverified[fragment] = self._rows.reload(fragment), revision.checksum
                case m.ReadCheckpoint():
                    self._link.read_checkpoint(task)
                case tasks.Store(checkpoint, snapshot):
                    self._store(checkpoint, snapshot, self._connection)
                case tasks.Restore(optimizer_state):
                    self._restore(optimizer_state)
                case m.Evaluate(ticket):
                    self._evaluation = self._evaluate(ticket, self._trainer.evaluate(), self._connection)
                case m.Reset():
                    self._anchors.reset()
                    self._record("island_reset")
                case m.Exit():
                    self._exit = task
                case _:
                    self._connection.send(task, more=True)

    def _completing(self, header: m.Contribution) -> Callable[[], m.Contribution]:
        """Returns a function that waits for the payload to leave the devices. Call it off the step thread."""
        if header.payload or not header.steps:
            return lambda: header
        fetch = self._anchors.last_contribution(self._anchors.layout.fragment_of(header.round))
        return lambda: replace(header, **fetch()._asdict())

    def _upload(self, header: m.Copy) -> None:
        if self._anchors.checksum(header.fragment) != header.revision.checksum:
            return self._carry_out(self._protocol.invalidate(header.fragment))
        return self._link.upload(header)

    def _store(self, checkpoint: str, snapshot: IslandSnapshot | None, connection: Connection[m.ToIsland]) -> None:
        checkpoints = self._trainer.checkpoints
        in_flight = [self._completing(header) for header in snapshot.in_flight] if snapshot else []

        def finish() -> None:
            if snapshot:
                whole = replace(snapshot, in_flight=tuple(complete() for complete in in_flight))
                checkpoints.save_snapshot(checkpoint, self._name, whole)
            self._events.flush()  # the summary follows the last checkpoint, and must count every step
            if self._run.scratch:
                checkpoints.prune_unpublished(self._spec.checkpoint.keep + 1)

        def reply(saving: Future[None]) -> None:
            error = saving.exception()
            connection.send(m.Saved(checkpoint, str(error)[:500] if error else None))

        self._trainer.save(checkpoint, self._name, snapshot is not None, then=finish).add_done_callback(reply)
        self._is_disturbed = True

    def _restore(self, saved: m.SavedOptimizer | None) -> None:
        problem = saved and self._trainer.restore(
            saved.checkpoint, saved.island, saved.is_snapshot, saved.island == self._name
        )
        if saved and problem and saved.is_snapshot:
            raise InputError(str(problem))
        if problem or saved is None:
            self._protocol.warm_up()
            return self._record("island_restored", moments=None, reason=problem or "no checkpoint has any")
        load = self._trainer.checkpoints.load_snapshot
        self._protocol.restored(saved, load(saved.checkpoint, saved.island) if saved.is_snapshot else None)
        if saved.is_snapshot:
            self._link.resend(saved, [*self._protocol.in_flight.values()])
        return self._record("island_restored", moments=saved.island, checkpoint=saved.checkpoint)

    def _step(self, boundary: float) -> None:
        is_traced = self._trainer.follow_profile(self._protocol.step + 1)
        is_disturbed = self._is_disturbed or self._trainer.is_saving or is_traced
        planned = self._protocol.begin_step(self._trainer.injected.corruption)
        step = self._trainer.step(planned.positions, planned.upcoming, planned.rate, boundary, planned.corruption)
        self._is_disturbed = False
        self._last_step = time.monotonic()
        timing = _slowest_hosts(self._hosts.timings, is_disturbed)
        reports = self._protocol.end_step(step["seconds"], step, timing)
        self._record("step", step=self._protocol.step, **step)
        self._carry_out(reports)

    def _evaluate(
        self, ticket: int, results: Iterator[EvalLoss | None], connection: Connection[m.ToIsland]
    ) -> Iterator[None]:
        """Pauses after each batch, so that the island goes on answering rounds."""
        while (result := next(results)) is None:
            yield
        connection.send(m.Evaluated(ticket, result.loss, result.by_set))
        self._evaluation = None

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
            self._record(event, **fields)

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

    def _record(self, event: str, **fields: object) -> None:
        self._events.record(event, island=self._name, **fields)


def _slowest_hosts(hosts: Sequence[HostTiming], is_disturbed: bool) -> Timing:
    data, compute, stalled, _ = (HostShare(max(each), each.index(max(each))) for each in zip(*hosts, strict=True))
    return Timing(data, compute, stalled, is_disturbed)
