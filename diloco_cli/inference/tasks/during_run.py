"""Scores a run's tasks on an island's own mesh, in short turns, so that the island goes on answering the syncer.

lm-eval runs to its end once it is called, so it gets a thread of its own. Only the step thread may use the devices, and
so it takes each batch over from that thread.
"""

import queue
import threading
from collections.abc import Callable, Generator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from typing import Any

import jax

from diloco_cli.errors import DilocoError
from diloco_cli.inference.tasks import import_harness
from diloco_cli.inference.tasks.answering import Answerer
from diloco_cli.inference.tasks.task_model import TaskModel
from diloco_cli.spec.abstract_model import Params
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.train.trainer import Trainer
from diloco_cli.weights.source import RunModel

_TURN_SECONDS = 0.02  # the longest that the step thread waits for a batch before it looks after the island again

_Call = tuple[Future[Any], Callable[..., Any], tuple[Any, ...]]
_Outcome = tuple[dict[str, float], str | None]  # the scores, and any warning about them


class RunBenchmarks:
    """The `Benchmarks` of an island's trainer. `record` writes one of the island's events."""

    def __init__(self, run: RunDirectory, spec: RunSpec, model: TaskModel, record: Callable[..., None]) -> None:
        self._run = run
        self._spec = spec
        self.model = model
        self._record = record
        self._last_warning: str | None = None

    def begin(self, params: Params) -> None:
        self.model.params = params

    def scores(self) -> Generator[None, None, dict[str, float]]:
        """Yields after each turn, and returns the scores. Tasks that cannot be scored cost the run only a warning."""
        calls = queue.SimpleQueue[_Call]()
        outcome = Future[_Outcome]()
        abandoned = Future[None]()
        threading.Thread(target=self._run_harness, args=(calls, outcome, abandoned), name="tasks", daemon=True).start()
        try:
            while not outcome.done():
                self._take_turn(calls)
                yield
        except GeneratorExit:  # a new syncer has asked for another evaluation
            abandoned.set_result(None)
            raise
        self.model.release()
        try:
            scores, warning = outcome.result()
        except DilocoError as error:
            scores = {}
            warning = f"eval.tasks were not scored: {error}"
        if warning and warning != self._last_warning:
            self._record("warning", message=warning)
        self._last_warning = warning
        return scores

    def _take_turn(self, calls: "queue.SimpleQueue[_Call]") -> None:
        try:
            reply, function, arguments = calls.get(timeout=_TURN_SECONDS)
        except queue.Empty:
            self.model.hosts.pause()
        else:
            _answer(reply, function, arguments)

    def _run_harness(
        self, calls: "queue.SimpleQueue[_Call]", outcome: Future[_Outcome], abandoned: Future[None]
    ) -> None:
        def on_step_thread(function: Callable[..., Any], *arguments: Any) -> Any:
            reply = Future[Any]()
            calls.put((reply, function, arguments))
            wait([reply, abandoned], return_when=FIRST_COMPLETED)
            if abandoned.done():
                raise CancelledError
            return reply.result()

        try:
            source = RunModel(self._run, target=self._spec.model.target)
            answerer = Answerer(self.model, source.context, on_step_thread)
            settings = self._spec.eval
            harness = import_harness()
            tasks = harness.load_tasks(settings.tasks)
            scores = harness.scores(tasks, answerer, source.tokenizer(), source.stop_tokens(), settings)
            outcome.set_result((scores, answerer.warning))
        except BaseException as error:
            outcome.set_exception(error)


def _answer(reply: Future[Any], function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    try:
        reply.set_result(function(*arguments))
    except jax.errors.JaxRuntimeError as error:  # a batch that does not fit the devices must not end the training
        reply.set_exception(error)


def benchmarks_for(
    run: RunDirectory, spec: RunSpec, trainer: Trainer, record: Callable[..., None]
) -> RunBenchmarks | None:
    """Returns what scores the run's tasks on the trainer's mesh, or None if the run has none."""
    if not spec.eval.tasks:
        return None
    state = trainer.state
    return RunBenchmarks(run, spec, TaskModel(state.programs.abstract_model, state.mesh, trainer.hosts), record)
