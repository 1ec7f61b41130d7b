"""One Orbax folder of named arrays. Orbax takes a third of a second to import, so the launcher goes without it."""

import contextlib
import functools
import glob
import os
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from diloco_cli import private_apis
from diloco_cli.store.buckets.object_stores import set_up
from diloco_cli.store.files.location import is_url

_CHUNK_BYTES = 32 * 2**20  # by default a shard is one chunk and a file holds many, and each is buffered whole
_PORTION_BYTES = 2**28  # about the most that is read at once
_INDEX = "manifest.ocdbt"  # each host writes an index of its own arrays, and the first host merges them into one
_FIRST_HOST = "ocdbt.process_0"
_SECOND_HOST = "ocdbt.process_1"


def write(path: str, arrays: Mapping[str, Any]) -> bool:
    """Writes the arrays, and returns whether this is the host that completed the folder."""
    import jax
    import orbax.checkpoint as ocp

    private_apis.stop_orbax_leaks()
    in_chunks = {name: ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES) for name in arrays}
    with _checkpointer(path, hosts=set(range(jax.process_count()))) as checkpointer:
        request = ocp.args.PyTreeSave(dict(arrays), save_args=in_chunks, ocdbt_target_data_file_size=_CHUNK_BYTES)
        checkpointer.save(path, request)
    return jax.process_index() == 0


def read(path: str, like: Mapping[str, Any] | None) -> Mapping[str, Any]:
    """Returns the arrays named in `like`, each in NumPy or on a sharding as it is there, or else all in NumPy.

    Each host reads its own shards, without waiting for the others.
    """
    import jax
    import orbax.checkpoint as ocp

    with _checkpointer(path, hosts={jax.process_index()}) as checkpointer:
        like = like or {name: np.empty(()) for name in checkpointer.metadata(path).item_metadata.tree}
        as_numpy = ocp.RestoreArgs(restore_type=np.ndarray)
        restore_args = {
            name: as_numpy if isinstance(array, np.ndarray) else ocp.ArrayRestoreArgs(sharding=array.sharding)
            for name, array in like.items()
        }

        arrays: dict[str, Any] = {}
        for names in _in_portions(like):
            request = ocp.args.PyTreeRestore(
                {name: like[name] for name in names},
                restore_args={name: restore_args[name] for name in names},
                partial_restore=True,
            )
            arrays |= checkpointer.restore(path, request)
        return arrays


def read_slices(path: str, name: str, slices: Sequence[slice], may_be_absent: bool = False) -> Iterator[Any]:
    """Yields these slices of one flat array, or nothing if the array `may_be_absent` and is.

    Orbax would read all of the array, so this asks tensorstore, which Orbax writes with.
    """
    import tensorstore

    set_up(path)
    base: Any = f"{path}/" if is_url(path) else {"driver": "file", "path": f"{path}/"}
    if path.startswith("s3://"):
        from diloco_cli.store.buckets import s3

        base = s3.kvstore(base)
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": base}).result()
    if may_be_absent and store.read(f"{name}/.zarray").result().state == "missing":
        return

    array = tensorstore.open({"driver": "zarr", "fill_missing_data_reads": False}, kvstore=store / f"{name}/").result()
    values_per_read = _PORTION_BYTES // 8  # each value has four bytes, and all that is read at once is held twice
    for wanted in slices:
        start, stop, _ = wanted.indices(array.shape[0])
        values = np.empty(stop - start, array.dtype.numpy_dtype)
        for first in range(start, stop, values_per_read):
            end = min(first + values_per_read, stop)
            values[first - start : end - start] = array[first:end].read().result()
        yield values


def lacks_index(folder: str, files: Collection[str]) -> bool:
    """Says whether several hosts wrote the folder and their indexes were never merged, so that it cannot be loaded."""
    return f"{folder}/{_SECOND_HOST}/{_INDEX}" in files and f"{folder}/{_INDEX}" not in files


@contextlib.contextmanager
def with_index(path: str) -> Iterator[str]:
    """Gives a path at which the folder can be loaded.

    Earlier versions merged no index under a path with brackets. Where one host wrote everything, its own index serves.
    """
    folder = Path(path)
    needs_view = (
        not (folder / _INDEX).exists() and (folder / _FIRST_HOST).exists() and not (folder / _SECOND_HOST).exists()
    )
    if not needs_view:
        yield path
        return
    with tempfile.TemporaryDirectory() as view:
        for entry in (*folder.iterdir(), *(folder / _FIRST_HOST).iterdir()):
            Path(view, entry.name).symlink_to(entry)
        yield view


@functools.cache
def _take_folder_names_literally() -> None:
    """Patches etils' glob, once, to escape the folder's own path.

    Orbax finds a folder's files with that glob, which would read brackets in the path as a pattern.
    """
    from etils import epath

    path_class: Any = type(epath.Path("/"))
    original = path_class.glob
    path_class.glob = lambda folder, pattern: original(epath.Path(glob.escape(os.fspath(folder))), pattern)


def _in_portions(like: Mapping[str, Any]) -> list[list[str]]:
    """Groups the arrays' names into portions of about `_PORTION_BYTES`. Orbax holds all that one call reads twice."""
    portions = defaultdict[int, list[str]](list)
    size = 0
    for name, array in like.items():
        size += array.size * array.dtype.itemsize
        portions[size // _PORTION_BYTES].append(name)
    return list(portions.values())


def _checkpointer(path: str, hosts: set[int]) -> Any:
    """Returns a checkpointer that launches nothing on a device, and so may run beside the step thread.

    With the hosts named, Orbax meets them through JAX's coordinator, and not by a collective.
    """
    import jax
    import orbax.checkpoint as ocp

    set_up(path)
    _take_folder_names_literally()
    if path.startswith("s3://"):
        from diloco_cli.store.buckets import s3

        private_apis.add_orbax_url_scheme("s3", s3.kvstore)

    # A bucket cannot rename a folder, and Orbax knows that only of gs://.
    in_place = ocp.options.AtomicityOptions(ocp.options.AtomicityMode.COMMIT_FILE) if is_url(path) else None
    checkpoint_name = path.split("/")[-2]
    options = ocp.options.MultiprocessingOptions(
        primary_host=min(hosts), active_processes=hosts, barrier_sync_key_prefix=checkpoint_name
    )
    handlers = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, ocp.type_handlers.NumpyHandler()),
        (jax.Array, ocp.type_handlers.ArrayHandler(use_replica_parallel=False)),
    )
    handler = ocp.PyTreeCheckpointHandler(
        multiprocessing_options=options, type_handler_registry=handlers, use_compression=False
    )
    return ocp.Checkpointer(handler, multiprocessing_options=options, atomicity_options=in_place)
