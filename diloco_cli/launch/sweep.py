"""Trains the points of a sweep, each in processes and a directory of its own."""

import contextlib
import shlex
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from diloco_cli.errors import DilocoError, InputError, StorageError, collecting
from diloco_cli.launch import prepare
from diloco_cli.launch.cluster.submission import confirm_together
from diloco_cli.launch.operations import obstacles
from diloco_cli.launch.run_process import RunProcess
from diloco_cli.report import ranking, sentences
from diloco_cli.report.console import plain_console
from diloco_cli.report.ranking import Result
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.location import Location
from diloco_cli.store.locks import try_lock
from diloco_cli.store.sweep import SweepDirectory
from diloco_cli.worker.signals import catching_stops

_POLL_SECONDS = 0.1


class Point(NamedTuple):
    varied: dict[str, str]
    named: list[str]  # the keys of all its overrides
    spec: RunSpec
    directory: Callable[[int], str]  # from its number in the sweep


class Interrupted(DilocoError):
    def __init__(self, message: str, by: signal.Signals) -> None:
        super().__init__(message)
        self.exit_code = 128 + by


class Sweep(contextlib.AbstractContextManager["Sweep"]):
    def __init__(self, folder: Path, jobs: int) -> None:
        self._directory, self._jobs, self._console = SweepDirectory(folder), jobs, plain_console()
        self._lock: contextlib.ExitStack | None = None
        self.results: list[Result] = []

    def __exit__(self, *_: object) -> None:
        if self._lock is None:
            return
        with self._lock:
            self._console.print("", ranking.table(self.results), "")
            failures = (
                f"Point {each.number} failed: {each.reason}." for each in self.results if each.state == "failed"
            )
            caveats = ranking.caveats([each.spec for each in self.results])
            for line in (*failures, *caveats, f"The table is in {self._directory.results}."):
                self._say(line)

    def run(self, points: Sequence[Point]) -> list[Result]:
        """Nothing is written before all of them are checked."""
        with self._directory.all_or_none(), collecting() as problems:
            results = []
            for point in points:
                with problems.noting():
                    results.append(self._place(point))
        to_do = [each for each in results if each.state != "finished"]
        confirm_together([each.spec for each in to_do])
        self._take_lock()
        self._directory.save()
        self.results += results
        self._save_table()
        if skipped := len(results) - len(to_do):
            self._say(f"{skipped} of {len(results)} points have finished before, and are skipped.")
        self._train(to_do)
        return results

    def _place(self, point: Point) -> Result:
        overrides = [f"{key}={value}" for key, value in point.varied.items()]
        number, run = self._directory.place(point.spec, overrides, point.named, point.directory)
        words = [point.spec.run.name, *(each for each in overrides if not each.startswith("run."))]
        spec = point.spec.with_values("run", dir=str(run.path), name=" ".join(filter(None, words)) or None)
        if spec.wandb.id:
            raise InputError("wandb.id would merge the points of a sweep. Leave it unset, and use wandb.group.")
        result = Result(
            number, point.varied, spec.with_values("wandb", group=spec.wandb.group or self._directory.group)
        )
        is_real = spec.is_submitted and not spec.dry_run
        if is_real and (summary := run.read_summary()) and summary["state"] == "finished":
            result.state, result.reason, result.summary = "finished", summary["reason"], summary
        elif problems := obstacles(spec):
            raise InputError(*problems)
        elif is_real and not run.exists:
            prepare.check(spec)
        return result

    def _take_lock(self) -> None:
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
        running: dict[RunProcess, Result] = {}
        with catching_stops() as signals:
            passed_on = 0
            while running or (waiting and not signals):
                while waiting and len(running) < self._jobs and not signals:
                    result = waiting.pop(0)
                    running[self._start(result)] = result
                for number in signals[passed_on:]:
                    passed_on += 1
                    for child in running:
                        child.process.send_signal(number)
                for child in [child for child in running if child.process.poll() is not None]:
                    self._conclude(running.pop(child), *child.finish(), is_interrupted=bool(signals))
                time.sleep(_POLL_SECONDS)
        if signals:
            again = shlex.quote(f"hydra.sweep.dir={self._directory.path}")
            raise Interrupted(f"The sweep got {signals[0].name}. With {again}, the same command goes on.", signals[0])

    def _start(self, result: Result) -> RunProcess:
        log = self._directory.logs / f"{result.number}.log" if self._jobs > 1 else None
        self._announce(result, f"starts; its output goes to {log}" if log else "starts")
        return RunProcess(result.spec, log)

    def _conclude(self, result: Result, code: int, error: str, is_interrupted: bool) -> None:
        spec = result.spec
        # After an error, any summary is of an earlier try.
        if not error and spec.is_submitted and (summary := RunDirectory(str(spec.run.dir)).read_summary()):
            result.state, result.reason, result.summary = summary["state"], summary["reason"], summary
        elif is_interrupted and spec.is_on_this_machine:
            result.state, result.reason = "stopped", "it had not begun to train"
        elif is_interrupted:
            result.state, result.reason = "left running", "`diloco stop` ends it"
        elif code:
            result.state, result.reason = "failed", error.rstrip(".") or f"its launcher exited with code {code}"
        else:
            result.state, result.reason = "compiled" if spec.dry_run else "prepared", "nothing was trained"
        outcome = result.reason if result.loss is None else f"held-out loss {sentences.loss(result.loss)}"
        self._announce(result, f"{result.state}: {outcome}")
        self._save_table()

    def _save_table(self) -> None:
        Location.of(self._directory.results).write(ranking.as_csv(self.results))

    def _announce(self, result: Result, news: str) -> None:
        self._say(sentences.stamped(f"point {result.number} ({result.label}) {news}", time.time()))

    def _say(self, line: str) -> None:
        with contextlib.suppress(OSError):  # a closed terminal
            self._console.print(line, soft_wrap=True)
