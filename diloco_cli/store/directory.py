"""Where each part of a run is kept."""

import contextlib
import io
import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import yaml
from numpy.typing import NDArray

from diloco_cli.errors import InputError, StorageError
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.validation import validate
from diloco_cli.store.formats import VERSIONS, check_version
from diloco_cli.sync.effects import Stop


def write_whole(path: Path, content: bytes, exclusive: bool = False, mode: int = 0o666) -> None:
    """Readers see all of it or nothing. If `exclusive`, raises FileExistsError and replaces nothing."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if exclusive:
            path.touch(exist_ok=False)
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        if exclusive and os.path.lexists(path):
            raise FileExistsError(path) from None
        raise StorageError(path.parent, error) from None


def write_document(path: Path, kind: str, fields: dict[str, Any]) -> None:
    write_whole(path, json.dumps({"format": VERSIONS[kind], **fields}, indent=2).encode() + b"\n")


def read_document(path: Path, kind: str) -> dict[str, Any] | None:
    try:
        fields = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}.") from None
    check_version(kind, fields.pop("format", None), path)
    return fields


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def events(self) -> Path:
        return self.path / "events"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def claims(self) -> Path:
        return self.path / "claims"

    @property
    def secrets(self) -> Path:
        return self.path / "secrets"

    @property
    def tokenizer(self) -> Path:
        return self.path / "tokenizer"

    @property
    def initial_model(self) -> Path:
        return self.path / "init"

    def muster(self, island: str) -> Path:
        return self.path / "hosts" / island

    def log(self, process: str) -> Path:
        return self.path / "logs" / f"{process}.log"

    def lock(self, purpose: str) -> Path:
        return self.path / "logs" / f".{purpose}.lock"

    @classmethod
    def check_unused(cls, path: Path) -> None:
        if any(os.path.lexists(path / name) for name in ("spec.yaml", "events", "checkpoints", "summary.json", "init")):
            raise _already_used(path)

    @classmethod
    def create(cls, path: Path, spec: RunSpec) -> Self:
        try:
            # Exclusive, so that of two launches into one directory only one goes ahead.
            _write_spec(path / "spec.yaml", spec, exclusive=True)
        except FileExistsError:
            raise _already_used(path) from None
        except StorageError as error:
            raise InputError(f"run.dir={error}.") from None
        return cls(path)

    def reopen(self, spec: RunSpec) -> None:
        """Makes an ended run live again. A spec that is replaced is kept beside the new one."""
        if spec != (earlier := self.read_spec()):
            self._write_first_free((self.path / f"spec.{number}.yaml" for number in itertools.count(1)), earlier)
            _write_spec(self.path / "spec.yaml", spec)
        (self.path / "summary.json").unlink(missing_ok=True)

    def check_writable(self) -> None:
        write_whole(probe := self.path / f".probe-{os.getpid()}", bytes(4096))
        probe.unlink()

    def read_spec(self) -> RunSpec:
        return _read_spec(self.path / "spec.yaml", missing=f"{self.path} is not a run directory")

    def add_joiner(self, spec: RunSpec, first_index: int) -> str:
        """Names an island that joins the live run, and stores its own settings."""
        paths = (self.path / "joins" / f"island-{index}.yaml" for index in itertools.count(first_index))
        return self._write_first_free(paths, spec).stem

    def read_joiner(self, name: str) -> RunSpec:
        return _read_spec(self.path / "joins" / f"{name}.yaml", missing=f"{name} is not an island of this run")

    def write_held_out(self, sample: NDArray[np.int32]) -> None:
        np.save(content := io.BytesIO(), sample)
        write_whole(self.path / "held_out.npy", content.getvalue())

    def read_held_out(self) -> NDArray[np.int32]:
        try:
            return np.load(self.path / "held_out.npy")
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"{self.path / 'held_out.npy'} cannot be read: {error}") from None

    def request_stop(self, stop: Stop) -> None:
        write_document(self.path / "stop.json", "stop", {"state": stop.state, "reason": stop.reason})

    def withdraw_stop(self) -> None:
        (self.path / "stop.json").unlink(missing_ok=True)

    def read_stop(self) -> Stop | None:
        request = read_document(self.path / "stop.json", "stop")
        return Stop(**request) if request else None

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_document(self.path / "summary.json", "summary", summary)

    def read_summary(self) -> dict[str, Any] | None:
        return read_document(self.path / "summary.json", "summary")

    def _write_first_free(self, paths: Iterator[Path], spec: RunSpec) -> Path:
        while True:
            with contextlib.suppress(FileExistsError):
                _write_spec(path := next(paths), spec, exclusive=True)
                return path


def _write_spec(path: Path, spec: RunSpec, exclusive: bool = False) -> None:
    document = {"format": VERSIONS["spec"], **spec.model_dump(mode="json")}
    write_whole(path, yaml.safe_dump(document, sort_keys=False, allow_unicode=True).encode(), exclusive)


def _read_spec(path: Path, missing: str) -> RunSpec:
    try:
        document = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise InputError(f"{missing}: {path.name}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    check_version("spec", document.pop("format", None) if isinstance(document, dict) else None, path)
    return validate(document)


def _already_used(path: Path) -> InputError:
    return InputError(
        f"run.dir={path} already holds a run, which is never overwritten. Use `diloco resume`, or another directory."
    )
