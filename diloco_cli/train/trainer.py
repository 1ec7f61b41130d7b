"""Stepping, evaluating and saving, on all the hosts of an island."""

import contextlib
import random
import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from diloco_cli.data.eval_sets import EvalLoss, EvalSample, Sums
from diloco_cli.data.order import BatchReader, Order
from diloco_cli.data.splits import Tokens
from diloco_cli.errors import DilocoError, InputError, StorageError
from diloco_cli.private_apis import set_orbax_barrier_timeout
from diloco_cli.spec.abstract_model import Params
from diloco_cli.spec.faults import Corruption
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.checkpointing.checkpoints import Checkpoints
from diloco_cli.store.checkpointing.verification import verify_folder
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.location import Disk
from diloco_cli.train import allocator
from diloco_cli.train.injected_faults import InjectedFaults
from diloco_cli.train.metrics import Fields
from diloco_cli.train.multihost import Hosts, on_all_hosts
from diloco_cli.train.profiling import tracing
from diloco_cli.train.state import StateCopy, TrainState
from diloco_cli.train.timing import HostMonitor

_LAG_SECONDS = 5  # how much later than the first host another may finish a save


class TrainingData(NamedTuple):
    order: Order
    held_out: EvalSample

    @classmethod
    def of(cls, run: RunDirectory, spec: RunSpec, order: Order) -> Self:
        return cls(order, EvalSample(run.read_held_out(), spec.data.eval_sets))


class Benchmarks(Protocol):
    """Scores the model on the run's `eval.tasks`."""

    def begin(self, params: Params) -> None:
        """Takes the parameters to score. Every host calls it."""

    def scores(self) -> Generator[None, None, dict[str, float]]:
        """Yields after each short turn of work on the first host, and returns the scores."""


class Trainer:
    """Feeds a `TrainState` with data, times its steps, and evaluates, saves and restores it."""

    def __init__(
        self, run: RunDirectory, spec: RunSpec, name: str, state: TrainState, hosts: Hosts, data: TrainingData
    ) -> None:
        self.hosts = hosts
        self.state = state
        self._spec = spec
        self.evaluated_model: Callable[[], Params] = lambda: state.params
        self.benchmarks: Benchmarks | None = None
        self.checkpoints = Checkpoints(run.scratch or run.checkpoints)
        self._held_out = data.held_out
        self.order = data.order
        self._reader = BatchReader(data.order, spec.failure.outage_seconds)
        self._losses: Iterator[list[Sums]] = iter(())
        self._saver = ThreadPoolExecutor(1, "checkpoint")
        self._saving: Future[None] | None = None
        self._monitor = HostMonitor()
        self.injected = InjectedFaults(spec.chaos)
        self._profile_folder = (run.scratch or run.path) / f"profile/{name}"
        self._spill_folder = Path(run.path) if isinstance(run.path, Disk) else None
        self._tracing = contextlib.ExitStack()
        self._is_tracing = False
        set_orbax_barrier_timeout(spec.failure.progress_seconds)
        allocator.trim()
        is_on_cpu = state.shape.chip.platform == "cpu"
        if is_on_cpu:
            allocator.leave_gaps()
        # A step with so large a buffer cannot reuse what an exchange has freed, which would only add to its peak.
        self._trims_before_steps = is_on_cpu and state.working_bytes > allocator.LARGEST_KEPT_BYTES

    def step(
        self,
        positions: Sequence[int],
        upcoming: Sequence[int],
        rate: float,
        boundary: float,
        corruption: Corruption | None = None,
    ) -> dict[str, Any]:
        """Takes a step that lasts at least `train.min_step_seconds`, and returns the fields of its event.

        `positions` are the sequences to train on, and `upcoming` those to read ahead. The step's time runs from
        `boundary`, which is when the exchange before it began.
        """
        exchange_seconds = time.monotonic() - boundary
        pace = self._spec.train.min_step_seconds * len(positions) / self.state.shape.batch_size
        least_seconds = max(0.0, pace * random.gauss(1, self._spec.chaos.jitter) - exchange_seconds)
        fields = self.untimed_step(positions, upcoming, rate, corruption, least_seconds)
        timings = self.hosts.timings
        fields |= {"seconds": time.monotonic() - boundary, "exchange_seconds": exchange_seconds}
        fields |= timings[0]._asdict()
        if len(timings) > 1:
            fields["hosts"] = [timing._asdict() for timing in timings]
        return fields

    def untimed_step(
        self,
        positions: Sequence[int],
        upcoming: Sequence[int],
        rate: float,
        corruption: Corruption | None,
        least_seconds: float = 0.0,
    ) -> Fields:
        """Takes a step, and returns those fields of its event that no clock decides."""
        metrics = self._step(list(positions), list(upcoming), rate, least_seconds, corruption)
        fields = {
            "tokens": len(positions) * self._spec.train.seq_len,
            "lr": rate,
            "blocks": sorted({position // self._spec.data.block_size for position in positions}),
            **metrics,
        }
        if self._reader.newly_repeating:
            fields["repeats"] = self._reader.newly_repeating
        return fields

    def follow_profile(self, next_step: int | None) -> bool:
        """Starts or stops the profiler as the next step needs, or stops it for None.

        Returns whether the profiler disturbs that step's time.
        """
        first = self._spec.profile.first_step
        was_tracing = self._is_tracing
        is_wanted = bool(first and next_step and first <= next_step < first + self._spec.profile.steps)
        if is_wanted != was_tracing:
            self._trace(is_wanted)
        return is_wanted or was_tracing

    @on_all_hosts
    def _trace(self, is_wanted: bool) -> None:
        self._is_tracing = is_wanted
        if is_wanted:
            self._tracing.enter_context(tracing(self._profile_folder))
        else:
            self._tracing.close()

    @on_all_hosts
    def _step(
        self,
        positions: Sequence[int],
        upcoming: Sequence[int],
        rate: float,
        least_seconds: float,
        corruption: Corruption | None,
    ) -> Fields:
        """Takes a step that lasts at least `least_seconds`, beyond any wait for data.

        With fewer positions than a batch has, it runs fewer microbatches.
        """
        began = time.monotonic()
        data_seconds = 0.0

        def own_rows(places: NDArray[np.intp]) -> Tokens:
            nonlocal data_seconds
            asked = time.monotonic()
            rows = self._reader.batch([positions[place] for place in places])
            self._reader.read_ahead([upcoming[place] for place in places] if upcoming else [])
            self.injected.delay("slow_input", least_seconds or self.hosts.own_timing.compute_seconds)
            data_seconds = time.monotonic() - asked
            return rows

        if self._trims_before_steps:
            allocator.trim()
        metrics = self.state.step(own_rows, rate, len(positions), corruption)
        padding = began + data_seconds + least_seconds - time.monotonic()
        if padding > 0:
            time.sleep(padding)
        self.injected.delay("slow_compute", time.monotonic() - began - data_seconds)
        self.hosts.own_timing = self._monitor.timing(data_seconds, time.monotonic() - began - data_seconds)
        return metrics

    @property
    def is_saving(self) -> bool:
        return self._saving is not None and not self._saving.done()

    def evaluate(self) -> Iterator[EvalLoss | None]:
        """Returns an iterator that evaluates one batch at a time. It yields None after each, and then the result.

        The result is that of the model as it is now, however much later it is iterated.
        """

        def batch_by_batch() -> Iterator[EvalLoss | None]:
            losses: list[Sums] = []
            while batch_losses := self._evaluate_batch():
                losses += batch_losses
                yield None
            scores = (yield from self.benchmarks.scores()) if self.benchmarks else {}
            yield EvalLoss.of(losses, self._held_out)._replace(scores=scores)

        self._begin_evaluation()
        return batch_by_batch()

    @on_all_hosts
    def save(
        self, checkpoint: str, island: str, with_params: bool, *, then: Callable[[], object] = lambda: None
    ) -> Future[None]:
        """Saves a copy of the state on another thread, so that a step never waits for the disk, and calls `then`.

        Each host writes its own shards.
        """

        def write(snapshot: StateCopy) -> None:
            try:
                snapshot.save(self.checkpoints, checkpoint, island)
            except StorageError as error:
                print(error, file=sys.stderr)  # on a host that only follows, nothing else would report it
                raise
            then()

        if self._saving and not self.hosts.is_first:
            wait([self._saving], _LAG_SECONDS)
        if not self.hosts.agree(not self.is_saving):  # a host has room for one copy
            return _failed(DilocoError("it is still saving the one before"))
        try:
            snapshot = self.state.snapshot(with_params, self._spill_folder)
            problem = None
        except StorageError as error:
            problem = error
        if not self.hosts.agree(problem is None):
            return _failed(problem or DilocoError("another of its hosts has no room on its disk"))
        self._saving = self._saver.submit(write, snapshot)
        return self._saving

    @on_all_hosts
    def restore(self, checkpoint: str, island: str, with_params: bool, is_own: bool = True) -> str | None:
        """Restores what `island` saved in a checkpoint, and returns None.

        If any host cannot, all of them start their optimizer fresh, and the reason is returned.
        """
        self.state.optimizer_state = None  # to make room
        allocator.trim()
        try:
            if self.hosts.is_first:
                verify_folder(self.checkpoints, checkpoint, island)
            snapshot = dict(self.checkpoints.load(checkpoint, island, self.state.abstract_snapshot(with_params)))
            problem = None
        except InputError as error:
            snapshot = {}
            problem = str(error)
            if not self.checkpoints.has(checkpoint, island):
                problem = f"what {island} saved in checkpoint {checkpoint} is not within this island's reach"
        if self.hosts.agree(problem is None):
            self.state.adopt(snapshot, is_own)
        else:
            problem = problem or str(self.checkpoints.damaged(checkpoint, f"{island}: on another of its hosts"))
            self.state.reset_optimizer()
        allocator.trim()
        return problem

    @on_all_hosts
    def _begin_evaluation(self) -> None:
        allocator.trim()
        params = self.evaluated_model()
        self._losses = self.state.held_out_losses(params, self._held_out.tokens)
        if self.benchmarks:
            self.benchmarks.begin(params | self.state.frozen)

    @on_all_hosts
    def _evaluate_batch(self) -> list[Sums]:
        """Returns the losses of the next held-out batch, or [] after the last one."""
        losses = next(self._losses, [])
        if not losses:
            allocator.trim()  # the copy of the model that was evaluated has just been freed
        return losses


def _failed(error: DilocoError) -> Future[None]:
    future = Future[None]()
    future.set_exception(error)
    return future
