"""The island's loop: exchange at each step boundary, then step, evaluate or wait."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator

from diloco_cli.data.corpus import Corpus
from diloco_cli.data.order import Order
from diloco_cli.errors import DilocoError
from diloco_cli.island.compile_lock import first_to_compile
from diloco_cli.island.mesh import build_mesh
from diloco_cli.island.optimizer import learning_rate
from diloco_cli.island.replica import Replica
from diloco_cli.spec.blueprint import Params
from diloco_cli.spec.run import IslandSpec, RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.events import EventWriter
from diloco_cli.sync import messages as m
from diloco_cli.sync.participant import Contribute, Overwrite, Participant, Say, Task, Upload
from diloco_cli.sync.rules import Rules
from diloco_cli.transport.client import Arrived, Dropped, Link, Opened
from diloco_cli.transport.queues import Outbox
from diloco_cli.transport.wire import Sizes

_NOTABLE_WAIT_SECONDS = 0.5


class Island:
    def __init__(self, run: RunDirectory, spec: RunSpec, island: IslandSpec, events: EventWriter) -> None:
        self._spec, self._name, self._events = spec, island.name, events
        life = time.time_ns()
        self._record("island_started", pid=os.getpid())
        corpus = Corpus(spec.data, spec.train.seq_len)
        self._order = Order(corpus, spec.seed)
        self._held_out = corpus.held_out_sample(spec.eval.tokens)
        taking_turns = first_to_compile(run.compile_lock, spec.failure.heartbeat_seconds)
        with taking_turns if spec.platform.compile_cache else contextlib.nullcontext():
            self._replica = Replica(spec, island.batch_size, build_mesh(island))
            checksums = self._replica.checksums()
        self._protocol = Participant(Rules.of(spec), island.name, life, island.batch_size, island.devices, checksums)
        self._sizes = Sizes.of(self._replica.layout, self._replica.codec)
        self._outbox = Outbox(self._sizes)
        self._evaluation: Iterator[None] | None = None
        self._exit: m.Exit | None = None
        self._last_step = self._last_sign_of_life = time.monotonic()
        self._wait_is_recorded = False
        self._outage: tuple[float, str] | None = (self._last_step, "it has not published its address")
        self._patience = spec.failure.startup_seconds

    def train(self, find_syncer: Callable[[], str | None], token: str) -> None:
        """Returns when the syncer ends the run."""
        with Link(find_syncer, token, self._sizes, self._spec.failure.heartbeat_seconds) as link:
            timeout = 0.0
            while True:
                arrived = link.poll(timeout)
                boundary = time.monotonic()
                self._exchange(arrived)
                if self._exit:
                    break
                timeout = 0.0
                if self._evaluation:
                    next(self._evaluation, None)
                    self._show_life()
                elif obstacle := self._protocol.obstacle():
                    self._wait(obstacle)
                    timeout = min(_NOTABLE_WAIT_SECONDS, self._spec.failure.heartbeat_seconds / 4)
                else:
                    self._step(boundary)
        if self._exit.failed:
            raise DilocoError(f"The syncer dismissed {self._name}: {self._exit.reason}.")

    def _exchange(self, arrived: list[Opened | Arrived | Dropped]) -> None:
        for event in arrived:
            match event:
                case Opened(connection, outbox):
                    self._outbox, self._outage = outbox, None
                    self._patience = self._spec.failure.outage_seconds
                    outbox.send(self._protocol.connect(connection))
                case Arrived(connection, message):
                    self._carry_out(self._protocol.receive(connection, message))
                case Dropped(reason):
                    self._outage = self._outage[0] if self._outage else time.monotonic(), reason
        self._carry_out(self._protocol.answer(unsent=self._outbox.payloads))

    def _carry_out(self, tasks: list[Task]) -> None:
        for task in tasks:
            match task:
                case Say(message):
                    self._outbox.send(message)
                case Contribute():
                    self._outbox.send(task.header, self._replica.contribute(task))
                case Upload():
                    self._outbox.send(task.header, self._replica.upload(task))
                case Overwrite():
                    if not self._replica.overwrite(task):
                        self._carry_out(self._protocol.distrust(task.fragment))
                case m.Evaluate(ticket):
                    self._evaluation = self._evaluate(ticket, self._replica.global_model(), self._outbox)
                case m.Reset():
                    self._replica.reset()
                    self._record("island_reset")
                case m.Exit():
                    self._exit = task

    def _step(self, boundary: float) -> None:
        started = time.monotonic()
        positions, progress = self._protocol.begin_step()
        rate = learning_rate(self._spec.optimizer, progress)
        metrics = self._replica.trainer.step(self._order.batch(positions), rate)
        if (padding := boundary + self._spec.train.min_step_seconds - time.monotonic()) > 0:
            time.sleep(padding)
        self._last_step, self._wait_is_recorded = time.monotonic(), False
        seconds = self._last_step - boundary
        reports = self._protocol.end_step(seconds)
        self._record(
            "step",
            step=self._protocol.step,
            tokens=len(positions) * self._spec.train.seq_len,
            lr=rate,
            seconds=seconds,
            exchange_seconds=started - boundary,
            **metrics._asdict(),
        )
        self._carry_out(reports)

    def _evaluate(self, ticket: int, model: Params, outbox: Outbox) -> Iterator[None]:
        """Pauses after each batch, so that the island goes on answering rounds."""
        self._record("evaluating")
        losses: list[float] = []
        for batch in self._replica.trainer.held_out_losses(model, self._held_out):
            losses += batch
            yield
        outbox.send(m.Evaluated(ticket, sum(losses) / len(losses)))
        self._evaluation = None

    def _wait(self, obstacle: str) -> None:
        now = time.monotonic()
        if self._outage and now - self._outage[0] >= self._patience:
            raise DilocoError(f"{self._name} could not reach the syncer for {self._patience:g} s: {self._outage[1]}.")
        if not self._wait_is_recorded and now - self._last_step >= _NOTABLE_WAIT_SECONDS:
            self._wait_is_recorded = True
            self._record("waiting", reason=obstacle)
        self._show_life()

    def _show_life(self) -> None:
        """From this thread, unlike heartbeats: a stuck loop must fall silent."""
        now = time.monotonic()
        interval = min(_NOTABLE_WAIT_SECONDS, self._spec.failure.progress_seconds / 4)
        if now - max(self._last_step, self._last_sign_of_life) >= interval:
            self._last_sign_of_life = now
            self._outbox.send(m.Paused())

    def _record(self, event: str, **fields: object) -> None:
        self._events.record(event, island=self._name, **fields)
