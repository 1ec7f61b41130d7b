"""An island that cannot reach the run's directory, and gets what it needs through the syncer.

Run as a program with an address, this says whether the run's syncer answers there.
"""

import contextlib
import os
import sys
from pathlib import Path

import grpc

from diloco_cli import clock
from diloco_cli.data.shards import MANIFEST, read_manifest
from diloco_cli.errors import DilocoError, InputError, StorageError
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import TOKEN_COPIES, RunDirectory
from diloco_cli.store.files.location import Location, is_url
from diloco_cli.store.files.locks import waiting_for
from diloco_cli.store.files.polling import retrying
from diloco_cli.store.paths import location_of
from diloco_cli.transport import channel
from diloco_cli.transport.file_service import RemoteLocation
from diloco_cli.transport.security import Security

_TIMEOUT_SECONDS = 300  # the run's own deadlines are in the spec that is waited for
_DIAL_SECONDS = 5


def reach(address: str, security: Security, scratch: Path | None) -> RunDirectory:
    """Waits for the syncer at `address`, and returns the run's directory as seen through it.

    Local copies go to `scratch`, or else to a folder in the user's cache.
    """
    clock.start_from(0)  # the syncer's first answer brings the run's time
    root = RemoteLocation.root(address, security)
    try:
        retrying((root / "spec.yaml").read, _TIMEOUT_SECONDS)
    except StorageError as error:
        raise DilocoError(f"No syncer has answered for {_TIMEOUT_SECONDS} s: {error}.") from None
    spec = RunDirectory(root).read_settings()
    usual_scratch = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", _scratch_in_cache(spec))
    return RunDirectory(root, location_of(scratch or usual_scratch))


def script_removing_tokens(spec: RunSpec) -> str:
    """Returns a line for `sh` that removes the copies of the run's tokens from an island's usual scratch folder."""
    return f'rm -rf "${{XDG_CACHE_HOME:-$HOME/.cache}}"/{_scratch_in_cache(spec)}/{TOKEN_COPIES}*\n'


def _scratch_in_cache(spec: RunSpec) -> str:
    """Returns the run's usual scratch folder, relative to the user's cache."""
    return f"diloco/runs/{str(spec.wandb.id).encode().hex()}"


def with_tokens_in_reach(run: RunDirectory, spec: RunSpec) -> RunSpec:
    """Copies the prepared tokens that this machine cannot read, and returns a spec that names the copies.

    A step must not wait for the syncer, so everything is copied before training begins.
    """
    assert run.scratch is not None
    folders = []
    for number, folder in enumerate(spec.data.prepared):
        if not _is_readable(folder):
            folder = str(_copy_of_tokens(run.scratch, spec, number))
            with waiting_for(Path(folder, ".lock")):
                _copy(run.path / f"tokens/{number}", location_of(folder))
        folders.append(folder)
    return spec.with_values("data", prepared=tuple(folders))


def copy_tokens_into(run: RunDirectory, spec: RunSpec) -> None:
    """Copies the local tokens into the run's directory, for a syncer on another machine to hand on to islands."""
    for number, folder in enumerate(spec.data.prepared):
        if not is_url(folder):
            _copy(location_of(folder), _copy_of_tokens(run.data, spec, number))


def tokens_to_serve(run: RunDirectory, spec: RunSpec) -> list[Location]:
    """Returns where the syncer finds each folder of prepared tokens: in the run's own copy, if that is complete."""
    locations = []
    for number, folder in enumerate(spec.data.prepared):
        copy = _copy_of_tokens(run.data, spec, number)
        locations.append(copy if MANIFEST in copy.entries() else location_of(folder))
    return locations


def keep_base(run: RunDirectory, spec: RunSpec) -> None:
    """Copies an adapter's base model to the scratch folder, and points `run.initial_model` at the copy.

    The model then crosses the link once, and not again when the island restarts.
    """
    assert run.scratch is not None
    folder = run.scratch / f"init-{spec.init.checksum}"
    with waiting_for(Path(str(folder), ".lock")):
        _copy(run.initial_model, folder)
    run.initial_model = folder


def _copy_of_tokens(parent: Location, spec: RunSpec, number: int) -> Location:
    """Returns the place under `parent` for a copy of the folder `spec.data.prepared[number]`."""
    return parent / f"{TOKEN_COPIES}{spec.data.fingerprint}-{number}"


def _is_readable(folder: str) -> bool:
    try:
        return read_manifest(folder) is not None
    except InputError as error:
        print(f"{error} It is copied from the syncer.", file=sys.stderr)
        return False


def _copy(source: Location, target: Location) -> None:
    """Copies the files that `target` lacks, so a copy that was cut short goes on. The manifest comes last."""
    present = target.entries()
    for name in sorted(source.entries(), key=lambda name: name == MANIFEST):
        if name not in present and not name.startswith("."):
            (target / name).write((source / name).read() or b"", private=True)


def _answers(address: str) -> bool:
    """Returns whether the run's syncer answers there. The TLS handshake shows that it is nobody else's port."""
    with contextlib.suppress(grpc.FutureTimeoutError, InputError):
        with channel.dial(address, address, Security.without_spec(None), _DIAL_SECONDS) as connection:
            grpc.channel_ready_future(connection).result(_DIAL_SECONDS)
        return True
    return False


if __name__ == "__main__":
    print("answers" if _answers(sys.argv[1]) else "is silent")
