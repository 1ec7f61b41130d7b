"""An island that cannot reach the run's directory, and gets what it needs through the syncer.

Run as a program with an address, this says whether the run's syncer answers there.
"""

import contextlib
import os
import sys
from pathlib import Path

import grpc

from diloco_cli import clock
from diloco_cli.data.manifest import MANIFEST
from diloco_cli.data.shards import TokenShards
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
    usual_scratch = Path(
        os.environ.get("XDG_CACHE_HOME") or "~/.cache", "diloco/runs", str(spec.wandb.id).encode().hex()
    )
    return RunDirectory(root, location_of(scratch or usual_scratch))


def can_read_tokens(spec: RunSpec) -> bool:
    """Says whether this machine can read the run's tokens itself, and so need not get its rows from the syncer."""
    try:
        for folder in spec.data.prepared:
            TokenShards(folder).read(0, 1)
    except InputError:
        return False
    return True


def copy_tokens_into(run: RunDirectory, spec: RunSpec) -> None:
    """Copies the local tokens into the run's directory, for a syncer on another machine to hand on to islands."""
    for number, folder in enumerate(spec.data.prepared):
        if not is_url(folder):
            TokenShards(folder).copy_to(_copy_of_tokens(run, spec, number))


def with_tokens_at_hand(run: RunDirectory, spec: RunSpec) -> RunSpec:
    """Returns the spec with the run's own copy of each folder of tokens, where it has a complete one."""
    folders = []
    for number, folder in enumerate(spec.data.prepared):
        copy = _copy_of_tokens(run, spec, number)
        folders.append(copy.path if MANIFEST in copy.entries() else folder)
    return spec.with_values("data", prepared=tuple(folders))


def keep_base(run: RunDirectory, spec: RunSpec) -> None:
    """Copies an adapter's base model to the scratch folder, and points `run.initial_model` at the copy.

    The model then crosses the link once, and not again when the island restarts.
    """
    assert run.scratch is not None
    folder = run.scratch / f"init-{spec.init.checksum}"
    with waiting_for(Path(str(folder), ".lock")):
        _copy(run.initial_model, folder)
    run.initial_model = folder


def _copy_of_tokens(run: RunDirectory, spec: RunSpec, number: int) -> Location:
    """Returns the place in the run's directory for a copy of the folder `spec.data.prepared[number]`."""
    return run.data / f"{TOKEN_COPIES}{spec.data.fingerprint}-{number}"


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
