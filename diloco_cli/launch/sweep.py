"""Trains the points of a sweep, each in processes and a directory of its own."""

import contextlib
import functools
import posixpath
import shlex
import signal
import sys
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from diloco_cli.data import sources
from diloco_cli.data.corpus import Corpus
from diloco_cli.data.eval_sets import eval_sample
from diloco_cli.data.files import with_absolute_paths
from diloco_cli.data.preparation import cache
from diloco_cli.errors import DilocoError, InputError, StorageError, collecting, refuse
from diloco_cli.launch.cluster.submission import confirm_together
from diloco_cli.launch.preparation.preflight import check_new_run
from diloco_cli.launch.preparation.resolving import placed
from diloco_cli.launch.run_process import RunProcess
from diloco_cli.launch.starting import obstacles
from diloco_cli.report import ranking, sentences
from diloco_cli.report.console import plain_console
from diloco_cli.report.ranking import Result, TextDigests, sample_digest
from diloco_cli.spec.checks.changes import changes_to_experiment
from diloco_cli.spec.data import Data, SyntheticData, eval_paths_of
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.locks import try_lock
from diloco_cli.store.paths import location_of
from diloco_cli.store.sweep import SweepDirectory
from diloco_cli.worker.signals import catching_stops

_POLL_SECONDS = 0.1
_OF_THE_ALGORITHM = "optimizer", "method", "outer", "compression"  # sections that rarely keep a point from starting
_PLACES = "paths", "eval_paths", "tokenizer", "template", "cache"  # the keys of `data` that say where files are


class Point(NamedTuple):
    """One combination of a sweep's values, with the spec that it gives."""

    varied: dict[str, str]
    named: list[str]  # the keys of all its overrides
    spec: RunSpec
    directory: Callable[[int], str]  # gives its run's directory from its number in the sweep


class Interrupted(DilocoError):
    """A signal has ended the sweep, and decides its exit code."""

    def __init__(self, message: str, by: signal.Signals) -> None:
        super().__init__(message)
        self.exit_code = 128 + by


class Sweep(contextlib.AbstractContextManager["Sweep"]):
    """Trains points, up to `jobs` at a time. On leaving the context, it prints the table of all results."""

    def __init__(self, folder: Path, jobs: int, is_search: bool = False) -> None:
        """A search picks the lowest loss by itself, so it takes only points whose losses can be compared."""
        self._directory = SweepDirectory(folder)
        self._jobs = jobs
        self._console = plain_console()
        self._lock: contextlib.ExitStack | None = None
        self._is_search = is_search
        self._digests_of = functools.cache(_digests_of)
        self._passed: set[Hashable] = set()
        self.results: list[Result] = []

    def __exit__(self, *_: object) -> None:
        if self._lock is None:
            return
        with self._lock:
            self._console.print("", ranking.table(self.results), "")
            failed = [result for result in self.results if result.state == "failed"]
            failures = [f"Point {result.number} failed: {result.reason}." for result in failed]
            caveats = ranking.notes(self.results)
            for line in (*failures, *caveats, f"The table is in {self._directory.results}."):
                self._say(line)

    def run(self, points: Sequence[Point]) -> list[Result]:
        """Trains those of the points that have not finished before, and returns the results of all of them.

        Nothing is written before all of them are checked.
        """
        with self._directory.all_or_none(), collecting() as problems:
            results = []
            news: list[str] = []
            for point in points:
                with problems.noting():
                    results.append(self._place(point, news))
            if self._is_search:
                problems += _incomparable([*self.results, *results])
        to_do = [result for result in results if result.state != "finished"]
        confirm_together([result.spec for result in to_do])
        self._take_lock()
        self._directory.save()
        self.results += results
        self._save_table()

        for line in news:
            self._say(line)
        skipped = len(results) - len(to_do)
        if skipped:
            self._say(f"{skipped} of {len(results)} points have finished before, and are skipped.")
        self._train(to_do)
        return results

    def _place(self, point: Point, news: list[str]) -> Result:
        """Gives the point its number and directory, and checks that it can start. Returns its result so far."""
        overrides = [f"{key}={value}" for key, value in point.varied.items()]
        number, run = self._find_run(point, overrides, news)

        name_words = [point.spec.run.name, *(override for override in overrides if not override.startswith("run."))]
        name = " ".join(word for word in name_words if word)
        spec = point.spec.with_values("run", dir=str(run.path), name=name or None)
        if spec.wandb.id:
            raise InputError("wandb.id would merge the points of a sweep. Leave it unset, and use wandb.group.")
        group = spec.wandb.group or self._directory.group
        result = Result(number, point.varied, spec.with_values("wandb", group=group))

        will_train = spec.is_submitted and not spec.dry_run
        summary = run.read_summary() if will_train else None
        if summary and summary["state"] == "finished":
            _take_outcome(result, run, summary)
            return result
        self._check(spec, is_new=will_train and not run.exists)
        if will_train and self._is_search:
            result.text = self._present_digests(spec, run)
        return result

    def _check(self, spec: RunSpec, is_new: bool) -> None:
        """Refuses a point that cannot start, unless one that is alike has passed.

        The checks load tokenizers and tasks, and ask clusters, which takes seconds. A point's own launch repeats them.
        """
        unchecked = {"run", "seed"} if spec.plugins else {"run", "seed", *_OF_THE_ALGORITHM}
        checked = spec.model_dump_json(exclude=unchecked)
        kind = checked, spec.method.name, posixpath.dirname(str(spec.run.dir)), is_new
        if kind in self._passed:
            return
        refuse(obstacles(spec))
        if is_new:
            check_new_run(spec)
        self._passed.add(kind)

    def _find_run(self, point: Point, overrides: list[str], news: list[str]) -> tuple[int, RunDirectory]:
        """Returns the number and the directory of the point's run, which may exist from an earlier try.

        An earlier run that no longer stands for the point is passed over, and gets a line in `news`.
        """
        while True:
            number, run = self._directory.place(point.spec, overrides, point.named, point.directory)
            change = self._change_since(point, run)
            if change is None:
                return number, run
            news.append(f"Point {number} is left out, since {change}. A new point takes its place.")
            self._directory.supersede(number)

    def _change_since(self, point: Point, run: RunDirectory) -> str | None:
        """Returns why the run that holds the point no longer stands for it, or None if it still does."""
        if not run.exists:
            return None
        first, *later = [*run.read_earlier_settings(), run.read_settings()]
        changes = dict.fromkeys(change for spec in later for change in changes_to_experiment(first, spec, point.varied))
        if changes:
            return f"it was resumed with {' '.join(changes)}"

        # The text is looked at with the run's own settings, since it keeps the defaults of the version that began it.
        places = {key: getattr(point.spec.data, key) for key in _PLACES if hasattr(point.spec.data, key)}
        spec = first.with_values("data", **places)
        if not _has_files(spec.data):
            return None  # what was trained on them still stands
        present = self._present_digests(spec, run)
        is_same = present.training == first.data.fingerprint
        if is_same and eval_paths_of(spec.data):  # any other held-out text is a part of the corpus
            is_same = present.held_out == _stored_digests(run).held_out
        return None if is_same else "its text has changed"

    def _present_digests(self, spec: RunSpec, run: RunDirectory) -> TextDigests:
        """Returns the digests of the training and held-out text that the spec's files give at present."""
        data = with_absolute_paths(placed(spec, run.path).data)
        return self._digests_of(_as_configured(data), spec.train.seq_len, spec.eval.tokens)

    def _take_lock(self) -> None:
        """Takes the lock that keeps other sweeps out of the directory, unless this sweep has it already."""
        if self._lock is not None:
            return
        with contextlib.ExitStack() as stack:
            try:
                self._directory.logs.mkdir(parents=True, exist_ok=True)
                is_ours = stack.enter_context(try_lock(self._directory.logs / ".sweep.lock"))
            except OSError as error:
                raise InputError(f"hydra.sweep.dir={StorageError(self._directory.path, error)}.") from None
            if not is_ours:
                raise InputError(f"Another sweep is running in {self._directory.path}.")
            self._lock = stack.pop_all()

    def _train(self, waiting: list[Result]) -> None:
        """Runs the points' processes to their ends. A signal is passed on to them, and no further point starts."""
        running: dict[RunProcess, Result] = {}
        with catching_stops() as signals:
            signals_passed_on = 0
            while running or (waiting and not signals):
                while waiting and len(running) < self._jobs and not signals:
                    result = waiting.pop(0)
                    running[self._start(result)] = result

                for received in signals[signals_passed_on:]:
                    signals_passed_on += 1
                    for child in running:
                        child.process.send_signal(received)

                ended = [child for child in running if child.process.poll() is not None]
                for child in ended:
                    result = running.pop(child)
                    code, error = child.finish()
                    self._conclude(result, code, error, is_interrupted=bool(signals))
                time.sleep(_POLL_SECONDS)
        if signals:
            again = shlex.quote(f"hydra.sweep.dir={self._directory.path}")
            raise Interrupted(f"The sweep got {signals[0].name}. With {again}, the same command goes on.", signals[0])

    def _start(self, result: Result) -> RunProcess:
        log = self._directory.logs / f"{result.number}.log" if self._jobs > 1 else None
        self._announce(result, f"starts; its output goes to {log}" if log else "starts")
        return RunProcess(result.spec, log)

    def _conclude(self, result: Result, code: int, error: str, is_interrupted: bool) -> None:
        """Fills in the result of a point whose process has ended, announces it and saves the table."""
        spec = result.spec
        run = RunDirectory(str(spec.run.dir))
        # After an error, any summary is of an earlier try.
        summary = run.read_summary() if spec.is_submitted and not error else None
        if summary:
            _take_outcome(result, run, summary)
        elif is_interrupted and spec.is_on_this_machine:
            result.state = "stopped"
            result.reason = "it had not begun to train"
        elif is_interrupted:
            result.state = "left running"
            result.reason = "`diloco stop` ends it"
        elif code:
            result.state = "failed"
            result.reason = error.rstrip(".") or f"its launcher exited with code {code}"
        else:
            result.state = "compiled" if spec.dry_run else "prepared"
            result.reason = "nothing was trained"
        outcome = result.reason if result.loss is None else f"held-out loss {sentences.loss(result.loss)}"
        self._announce(result, f"{result.state}: {outcome}")
        self._save_table()

    def _save_table(self) -> None:
        location_of(self._directory.results).write(ranking.as_csv(self.results))

    def _announce(self, result: Result, news: str) -> None:
        self._say(sentences.stamped(f"point {result.number} ({result.label}) {news}", time.time()))

    def _say(self, line: str) -> None:
        with contextlib.suppress(OSError):  # a closed terminal
            self._console.print(line, soft_wrap=True)


def _take_outcome(result: Result, run: RunDirectory, summary: dict[str, Any]) -> None:
    """Copies how the run has ended into its result."""
    result.state = summary["state"]
    result.reason = summary["reason"]
    result.summary = summary
    result.text = _stored_digests(run)


def _stored_digests(run: RunDirectory) -> TextDigests:
    """Returns the digests of the text that the run has trained and been evaluated on."""
    try:
        return TextDigests(str(run.read_settings().data.fingerprint), sample_digest(run.read_held_out()))
    except InputError:
        return TextDigests(training="", held_out=str(run.path))  # unknown, and so like no other


def _has_files(data: Data) -> bool:
    """Returns whether the data comes from files, and those can still be found."""
    if isinstance(data, SyntheticData):
        return False
    data = with_absolute_paths(data)
    try:
        cache.tokenizer_of(data)
        sources.sources(data)
    except InputError:
        return False
    return True


def _as_configured(data: Data) -> Data:
    """Returns the section without what a launcher has recorded in it."""
    recorded = {name: field.default for name, field in type(data).model_fields.items() if not field.is_required()}
    return data.model_copy(update=recorded)


def _digests_of(data: Data, seq_len: int, eval_tokens: int) -> TextDigests:
    """Returns the digests that a run would store if it began now. Text that is not in the cache is prepared."""
    data = cache.provide(data, cache.tokenizer_of(data), vocab_size=sys.maxsize, seq_len=seq_len).data
    corpus = Corpus(data, seq_len)
    fingerprint = corpus.fingerprint
    held_out = eval_sample(data, corpus, seq_len, eval_tokens).tokens
    return TextDigests(fingerprint, sample_digest(held_out))


def _incomparable(results: Sequence[Result]) -> Iterator[str]:
    """Yields a problem for each result whose held-out tokens differ from those of the first."""
    measured = [result for result in results if result.text]
    samples = [result.text.held_out for result in measured if result.text]
    for result, sample in zip(measured, samples, strict=True):
        if sample != samples[0]:
            yield (
                f"{result.label} has other held-out tokens than {measured[0].label}, so a search cannot compare their "
                "losses. Give all points the same tokenizer, train.seq_len, eval.tokens and held-out text "
                "(data.eval_paths), or sweep those in a grid."
            )
