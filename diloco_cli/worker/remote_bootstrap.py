"""An island that cannot reach the run's directory, and gets what it needs through the syncer."""

import os
import sys
import time
from pathlib import Path

from diloco_cli.data.shards import MANIFEST, read_manifest
from diloco_cli.errors import DilocoError, InputError, StorageError
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.location import Location
from diloco_cli.store.locks import waiting_for
from diloco_cli.transport.file_service import RemoteLocation
from diloco_cli.transport.security import Security

_TIMEOUT_SECONDS = 300  # the run's own deadlines are in the spec that is waited for


def reach(address: str, security: Security, scratch: Path | None) -> RunDirectory:
    root, deadline, has_said = RemoteLocation.root(address, security), time.monotonic() + _TIMEOUT_SECONDS, False
    while True:
        try:
            (root / "spec.yaml").read()
            break
        except StorageError as error:
            if time.monotonic() >= deadline:
                raise DilocoError(f"No syncer has answered for {_TIMEOUT_SECONDS} s: {error}.") from None
            if not has_said:
                print(f"Waiting for the syncer: {error}.", file=sys.stderr)
            has_said = True
            time.sleep(0.5)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "diloco/runs")
    run_id = str(RunDirectory(root).read_spec().wandb.id).encode().hex()
    return RunDirectory(root, Location.of(scratch or cache / run_id))


def with_tokens_in_reach(run: RunDirectory, spec: RunSpec) -> RunSpec:
    """Copies what this machine cannot read. A step must not wait for the syncer, so all is copied first."""
    assert run.scratch is not None
    folders = []
    for number, folder in enumerate(spec.data.prepared):
        if not _is_readable(folder):
            folder = str(run.scratch / f"tokens-{spec.data.fingerprint}-{number}")
            with waiting_for(Path(folder, ".lock")):
                _copy(run.path / f"tokens/{number}", Location.of(folder))
        folders.append(folder)
    return spec.with_values("data", prepared=tuple(folders))


def keep_base(run: RunDirectory, spec: RunSpec) -> None:
    """An adapter's base crosses the link once, and not again when the island restarts."""
    assert run.scratch is not None
    with waiting_for(Path(str(folder := run.scratch / f"init-{spec.init.checksum}"), ".lock")):
        _copy(run.initial_model, folder)
    run.initial_model = folder


def _is_readable(folder: str) -> bool:
    try:
        return read_manifest(folder) is not None
    except InputError as error:
        print(f"{error} It is copied from the syncer.", file=sys.stderr)
        return False


def _copy(source: Location, target: Location) -> None:
    """The manifest comes last, and a copy that was cut short goes on with the next file."""
    present = target.entries()
    for name in sorted(source.entries(), key=lambda name: name == MANIFEST):
        if name not in present and not name.startswith("."):
            (target / name).write((source / name).read() or b"")
