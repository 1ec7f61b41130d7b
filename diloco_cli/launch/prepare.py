"""From a valid spec to a run directory: everything that can go wrong before a process starts."""

import contextlib
import glob
import itertools
import secrets
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from diloco_cli.data.corpus import Corpus
from diloco_cli.errors import InputError, StorageError, collecting
from diloco_cli.launch.devices import cannot_start, raised_count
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
        problems += cannot_start(spec)
        with problems.noting():
            check_login(spec)
        with problems.noting():
            check_certificate(spec.network)
        corpus = Corpus(spec.data, spec.train.seq_len)
        corpus.check_fills(max(island.shape.batch_size for island in spec.islands))

    spec = spec.with_values("data", fingerprint=corpus.fingerprint)
    spec = spec.with_values("run", dir=_absolute(path), name=spec.run.name or path.resolve().name)
    spec = spec.with_devices_settled()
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
    codec = f" compression={spec.compression.codec}" if spec.method.has_syncer else ""
    lines = [f"Training {spec.model.name} with method={spec.method.name}{codec} in {path}"]
    if spec.run.shrunk:
        lines += ["This is a rehearsal. It changes:", *(f"  {change}" for change in spec.run.shrunk)]
    for shape, count in Counter(island.shape for island in spec.islands[: spec.seats]).items():
        hosts = f" on {shape.hosts} hosts" if shape.hosts > 1 else ""
        devices = f"{shape.chip.platform.upper()} devices in each: {shape.devices}{hosts}"
        lines.append(f"Islands: {count}. {devices} ({shape.mesh}). Batch: {shape.batch_size}.")
    if standing_by := len(spec.islands) - spec.seats:
        lines.append(f"Standing by: {standing_by}.")
    lines.append(f"Text: {sentences.count(corpus.tokens)} tokens. Documents: {corpus.documents:,}.")
    if (passes := spec.budget / (len(corpus.training) * spec.train.seq_len)) > 1:
        lines.append(f"The budget is {passes:.1f} times the training text, so the text repeats.")
    on_cpu = [island.shape for island in spec.islands if island.shape.chip.platform == "cpu"]
    return [*lines, *raised_count(max((shape.devices // shape.hosts for shape in on_cpu), default=0))]
