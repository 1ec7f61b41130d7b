"""From a valid spec to a run directory: everything that can go wrong before a process starts."""

import glob
import itertools
import os
import time
from pathlib import Path

from diloco_cli.data.corpus import Corpus
from diloco_cli.errors import InputError
from diloco_cli.launch.devices import flagged_count
from diloco_cli.report import sentences
from diloco_cli.report.tracking import check_login
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.sections import TextData
from diloco_cli.store.directory import RunDirectory


def prepare(spec: RunSpec) -> tuple[RunDirectory, RunSpec, list[str]]:
    """Creates the directory and writes the resolved spec. Also returns lines that introduce the run."""
    path = Path(spec.run.dir).expanduser() if spec.run.dir else _unused_path()
    if isinstance(spec.data, TextData):
        spec = spec.with_values("data", paths=tuple(map(_absolute_pattern, spec.data.paths)))

    problems: list[str] = []
    for check in (lambda: RunDirectory.check_unused(path), lambda: check_login(spec)):
        try:
            check()
        except InputError as error:
            problems += error.problems
    try:
        corpus = Corpus(spec.data, spec.train.seq_len)
        corpus.check_fills(spec.train.batch_size)
    except InputError as error:
        problems += error.problems
    if problems:
        raise InputError(*problems)

    spec = spec.with_values("data", fingerprint=corpus.fingerprint)
    spec = spec.with_values("run", dir=_absolute(path), name=spec.run.name or path.resolve().name)
    spec = spec.with_values("topology", devices=spec.island_devices)
    if spec.platform.compile_cache:
        spec = spec.with_values("platform", compile_cache=_absolute(spec.platform.compile_cache))
    return RunDirectory.create(path, spec), spec, _introduction(spec, path, corpus)


def _absolute(path: Path | str) -> str:
    return str(Path(path).expanduser().absolute())


def _absolute_pattern(pattern: str) -> str:
    """The working directory's own name is never a glob."""
    path = Path(pattern).expanduser()
    return str(path.absolute() if path.exists() else Path(glob.escape(str(Path.cwd())), path))


def _unused_path() -> Path:
    stem = time.strftime("runs/%Y-%m-%d_%H-%M-%S")
    candidates = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    return next(path for path in map(Path, candidates) if not path.exists())


def _introduction(spec: RunSpec, path: Path, corpus: Corpus) -> list[str]:
    island = spec.islands[0]
    mesh = ", ".join(f"{axis} {size}" for axis, size in island.mesh.sizes.items())
    lines = [
        f"Training {spec.model.name} with {spec.method.name} and {spec.compression.codec} compression, in {path}",
        f"Islands: {len(spec.islands)}. CPU devices in each: {island.devices} ({mesh}).",
        f"Text: {sentences.count(corpus.tokens)} tokens. Documents: {corpus.documents:,}.",
    ]
    if (passes := spec.budget / (len(corpus.training) * spec.train.seq_len)) > 1:
        lines.append(f"The budget is {passes:.1f} times the training text, so the text repeats.")
    flagged = flagged_count(os.environ.get("XLA_FLAGS", ""))
    if flagged is not None and flagged < island.devices:
        lines.append(f"XLA_FLAGS sets a device count of {flagged}; raising it to {island.devices} for each island.")
    return lines
