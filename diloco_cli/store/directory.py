"""Where each part of a run is kept."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from diloco_cli.errors import InputError
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.validation import validate
from diloco_cli.store.formats import VERSIONS, check_version


def write_document(path: Path, kind: str, fields: dict[str, Any]) -> None:
    """Writes versioned JSON that readers see whole or not at all."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(json.dumps({"format": VERSIONS[kind], **fields}, indent=2) + "\n", encoding="utf-8")
    partial.replace(path)


def read_document(path: Path, kind: str) -> dict[str, Any] | None:
    try:
        fields = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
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
    def compile_lock(self) -> Path:
        return self.path / "logs" / ".compiling"

    def log(self, process: str) -> Path:
        return self.path / "logs" / f"{process}.log"

    @classmethod
    def check_unused(cls, path: Path) -> None:
        if any(os.path.lexists(path / name) for name in ("spec.yaml", "events", "checkpoints", "summary.json")):
            raise _already_used(path)

    @classmethod
    def create(cls, path: Path, spec: RunSpec) -> Self:
        cls.check_unused(path)
        document = {"format": VERSIONS["spec"], **spec.model_dump(mode="json")}
        try:
            (path / "logs").mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"run.dir={path} cannot be created: {error.strerror}.") from None
        try:
            # Exclusive, so that of two launches into one directory only one goes ahead.
            with (path / "spec.yaml").open("x", encoding="utf-8") as file:
                yaml.safe_dump(document, file, sort_keys=False, allow_unicode=True)
        except FileExistsError:
            raise _already_used(path) from None
        run = cls(path)
        run.events.mkdir()
        return run

    def read_spec(self) -> RunSpec:
        path = self.path / "spec.yaml"
        try:
            document = yaml.safe_load(path.read_bytes())
        except OSError as error:
            raise InputError(f"{self.path} is not a run directory: spec.yaml: {error.strerror}.") from None
        except yaml.YAMLError as error:
            raise InputError(f"{path} is not valid YAML: {error}") from None
        check_version("spec", document.pop("format", None) if isinstance(document, dict) else None, path)
        return validate(document)

    def publish_address(self, address: str) -> None:
        write_document(self.path / "syncer.json", "address", {"address": address})

    def read_address(self) -> str | None:
        published = read_document(self.path / "syncer.json", "address")
        return published["address"] if published else None

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_document(self.path / "summary.json", "summary", summary)

    def read_summary(self) -> dict[str, Any] | None:
        return read_document(self.path / "summary.json", "summary")


def _already_used(path: Path) -> InputError:
    return InputError(f"run.dir={path} already holds a run, which is never overwritten. Choose another directory.")
