"""From a valid spec to a run directory: everything that can go wrong before a process starts."""

import contextlib
import glob
import itertools
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

from diloco_cli.data.corpus import Corpus
from diloco_cli.errors import InputError, StorageError, collecting
from diloco_cli.launch.devices import flagged_count
from diloco_cli.report import sentences
from diloco_cli.report.tracking import check_login
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.sections import TextData
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.locks import try_lock
from diloco_cli.transport.security import check_certificate, create_secrets


def prepare(spec: RunSpec) -> tuple[RunDirectory, RunSpec, list[str]]:
    """Creates a new run's directory. Also returns its resolved spec, and lines that introduce it."""
    path = Path(spec.run.dir).expanduser() if spec.run.dir else _unused_path()
    with collecting() as problems:
        with problems.noting():
            RunDirectory.check_unused(path)
        spec, introduction = resolve(spec, path)
    run = RunDirectory.create(path, spec)
    create_secrets(run, spec.network)
    return run, spec, introduction


def resolve(spec: RunSpec, path: Path) -> tuple[RunSpec, list[str]]:
    """Checks what the spec points to, and fills in all that depends on where and when the command is run."""
    if isinstance(spec.data, TextData):
        spec = spec.with_values("data", paths=tuple(map(_absolute_pattern, spec.data.paths)))
    files = {key: getattr(spec.network, key) for key in ("certificate", "key", "authority")}
    spec = spec.with_values("network", **{key: _absolute(file) for key, file in files.items() if file})
    with collecting() as problems:
        with problems.noting():
            check_login(spec)
        with problems.noting():
            check_certificate(spec.network)
        corpus = Corpus(spec.data, spec.train.seq_len)
        corpus.check_fills(spec.train.batch_size)

    spec = spec.with_values("data", fingerprint=corpus.fingerprint)
    spec = spec.with_values("run", dir=_absolute(path), name=spec.run.name or path.resolve().name)
    spec = spec.with_values("topology", devices=spec.island_devices)
    spec = spec.with_values("wandb", id=spec.wandb.id or secrets.token_hex(4))
    if spec.platform.compile_cache:
        spec = spec.with_values("platform", compile_cache=_absolute(spec.platform.compile_cache))
    return spec, _introduction(spec, path, corpus)


@contextlib.contextmanager
def exclusively(run: RunDirectory) -> Iterator[None]:
    """One supervisor to a run."""
    with contextlib.ExitStack() as stack:
        try:
            is_ours = stack.enter_context(try_lock(run.lock("supervisor")))
        except OSError as error:
            raise StorageError(run.path, error) from None
        if not is_ours:
            raise InputError(f"The run in {run.path} is live. `diloco stop` ends it, and `diloco join` adds to it.")
        yield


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
    standing_by = f", and {spec.failure.standby} standing by" if spec.failure.standby else ""
    lines = [
        f"Training {spec.model.name} with method={spec.method.name} compression={spec.compression.codec} in {path}",
        f"Islands: {spec.topology.count}{standing_by}. CPU devices in each: {island.devices} ({mesh}).",
        f"Text: {sentences.count(corpus.tokens)} tokens. Documents: {corpus.documents:,}.",
    ]
    if (passes := spec.budget / (len(corpus.training) * spec.train.seq_len)) > 1:
        lines.append(f"The budget is {passes:.1f} times the training text, so the text repeats.")
    flagged = flagged_count(os.environ.get("XLA_FLAGS", ""))
    if flagged is not None and flagged < island.devices:
        lines.append(f"XLA_FLAGS sets a device count of {flagged}; raising it to {island.devices} for each island.")
    return lines
