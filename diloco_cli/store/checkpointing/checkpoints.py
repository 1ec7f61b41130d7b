"""A run's checkpoints. The syncer and each island write Orbax folders of their own, and the manifest comes last:
a checkpoint without one does not exist.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from diloco_cli.algorithm.fragments import Tensor
from diloco_cli.algorithm.portions import RowSpan
from diloco_cli.errors import DamageError, StorageError
from diloco_cli.protocol.messages import Revision
from diloco_cli.protocol.state import CoordinatorState, IslandSnapshot
from diloco_cli.spec.sections import Checkpoint as CheckpointSettings
from diloco_cli.store.buckets.failures import access_failure
from diloco_cli.store.checkpointing import orbax_folders
from diloco_cli.store.checkpointing.integrity import list_files
from diloco_cli.store.checkpointing.retention import last_good, retained
from diloco_cli.store.files.formats import read_document, write_document
from diloco_cli.store.files.location import Location, absolute
from diloco_cli.store.paths import location_of

Arrays = Mapping[str, Any]

PARAMETER_PREFIX = "params."  # in an island's folder, beside its optimizer state

is_checkpoint_name = re.compile("[0-9]+-[0-9]+").fullmatch  # an epoch and a number

_MANIFEST = "manifest.json"
_FILE_LIST = ".files.json"
_SET_ASIDE = "set_aside"
_PUBLISHED = "published"  # tells a manifest that was lost from one that was never written
_FINAL = "final"


def array_name(fragment: int, kind: str = "values") -> str:
    """In a folder of the syncer. `kind` is a field of `FragmentState`."""
    return f"{kind}_{fragment}"


def _snapshot_file(island: str) -> str:
    return f"{island}.place"


class CheckpointManifest(msgspec.Struct, frozen=True):
    tensors: tuple[Tensor, ...]
    revisions: tuple[Revision, ...] = msgspec.field(name="stamps")  # by fragment
    parts: dict[str, tuple[int, ...]]  # the fragments in each of the syncer's folders
    islands: tuple[str, ...]  # the islands that have a folder
    state: CoordinatorState = msgspec.field(name="memory")
    files: dict[str, tuple[int, int | None]] = {}  # as an `integrity.FileList`; format 1 lists none
    rows: dict[str, tuple[RowSpan, ...]] = {}  # the spans in each folder, if shards have saved them

    @property
    def model_folders(self) -> tuple[str, ...]:
        return tuple(self.parts or self.islands)

    @property
    def needed_folders(self) -> tuple[str, ...]:
        """To train on. An island can start its optimizer fresh, unless its folder also holds parameters."""
        return *self.parts, *(self.islands if self.state.snapshot or not self.parts else ())


class StoredCheckpoint(NamedTuple):
    """A published checkpoint, as far as that shows without reading its arrays."""

    name: str
    manifest: CheckpointManifest | None  # None if it is damaged
    note: str | None  # what is wrong with the manifest
    set_aside: str | None  # why
    is_final: bool  # the run finished with it, and was extended later


class Checkpoints:
    def __init__(self, directory: Location | Path) -> None:
        self.directory = location_of(directory)

    def entries(self) -> list[StoredCheckpoint]:
        """Oldest first, whether or not they are damaged or set aside."""
        return list(filter(None, map(self.entry, self._names())))

    def complete(self) -> dict[str, CheckpointManifest]:
        """Those that the run can go on from, by name, oldest first."""
        return {each.name: each.manifest for each in self.entries() if each.manifest and not each.set_aside}

    def newest(self) -> str | None:
        """Damaged or not."""
        return next((each.name for each in reversed(self.entries()) if not each.set_aside), None)

    def last_good(self) -> str | None:
        """The newest from before any sign of divergence."""
        return last_good({name: manifest.state for name, manifest in self.complete().items()})

    def are_all_unpublished(self) -> bool:
        """Says whether the folder holds nothing but saves that were never completed."""
        return all(map(is_checkpoint_name, self.directory.entries())) and not self.entries()

    def newest_epoch(self) -> int:
        return max((int(name.partition("-")[0]) for name in self._names()), default=0)

    def optimizer_states(self) -> dict[str, str]:
        """For each island, the newest checkpoint that has its optimizer's state. The newest of all is last."""
        newest = {island: name for name, manifest in self.complete().items() for island in manifest.islands}
        return dict(sorted(newest.items(), key=lambda item: item[1]))

    def set_aside(self, name: str, reason: str) -> None:
        """It stays as it is, and is neither used nor pruned unless someone names it."""
        (self.directory / name / _SET_ASIDE).write(reason.encode())

    def keep_as_final(self, name: str) -> None:
        """Keeps a finished run's model from being pruned when the run trains on."""
        (self.directory / name / _FINAL).write(b"")

    def go_back_to(self, name: str | None, reason: str) -> list[str]:
        """Makes it the newest, and returns those that are set aside for that. None stands for the run's start."""
        later = [each.name for each in self.entries() if each.name > (name or "") and not each.set_aside]
        for each in reversed(later):
            self.set_aside(each, reason)
        if name:
            (self.directory / name / _SET_ASIDE).remove()
        return later

    def save(self, name: str, folder: str, arrays: Arrays) -> None:
        """NumPy or JAX arrays. In a runtime of several hosts, all of them call this."""
        self.directory.guard()
        try:
            is_first_host = orbax_folders.write(absolute(str(self.directory / name / folder)), arrays)
        except Exception as error:  # those of Orbax, tensorstore and each object store
            path = str(self.directory / name)
            raise (access_failure(path, error, "written") or StorageError(path, error)) from None
        if is_first_host:
            self._list_files(name, folder)

    def _list_files(self, name: str, written: str) -> None:
        """Each writer does its own, or the syncer would have to read what every island has saved."""
        files = list_files(self.directory / name, written)
        write_document(self.directory / name / f"{written}{_FILE_LIST}", "files", {"files": files})

    def load(self, name: str, folder: str, like: Arrays | None = None) -> Arrays:
        """All of it as NumPy arrays, or those that are in `like`, onto its shardings."""
        with self.reading(name, folder) as path:
            return orbax_folders.read(path, like)

    @contextlib.contextmanager
    def reading(self, name: str, folder: str) -> Iterator[str]:
        """Gives a library the folder's path, and tells from its errors whether the store or the files are at fault."""
        try:
            with (self.directory / name / folder).for_libraries() as stored, orbax_folders.with_index(stored) as path:
                yield path
        except StorageError:
            raise
        except Exception as error:  # Orbax raises plain Exceptions too
            failure = access_failure(str(self.directory / name / folder), error, "read")
            if failure:
                raise failure from None
            for path in (self.directory / name).files(folder):  # Orbax takes a file that it may not read for absent
                (self.directory / name / path).read(0, 1)
            raise self.damaged(name, f"{folder}: {str(error).partition(chr(10))[0][:200]}") from None

    def has(self, name: str, folder: str) -> bool:
        return folder in (self.directory / name).entries()

    def save_snapshot(self, name: str, island: str, snapshot: IslandSnapshot) -> None:
        (self.directory / name / _snapshot_file(island)).write(msgspec.msgpack.encode(snapshot))
        self._list_files(name, _snapshot_file(island))

    def load_snapshot(self, name: str, island: str) -> IslandSnapshot:
        try:
            return msgspec.msgpack.decode(
                (self.directory / name / _snapshot_file(island)).read() or b"", type=IslandSnapshot
            )
        except msgspec.DecodeError as error:
            raise self.damaged(name, f"{_snapshot_file(island)}: {error}") from None

    def damaged(self, name: str, detail: str) -> DamageError:
        return DamageError(f"{self.directory / name} is damaged ({detail}).")

    def publish(self, name: str, manifest: CheckpointManifest) -> None:
        """The manifest takes up the lists of files that the writers have left."""
        folder = self.directory / name
        writers = (*manifest.parts, *manifest.islands)
        lists = [each for each in folder.entries() if each.endswith(_FILE_LIST) and each.partition(".")[0] in writers]
        files: dict[str, Any] = {}
        for each in lists:
            files |= (read_document(folder / each, "files") or {})["files"]
        write_document(folder / _MANIFEST, "checkpoint", msgspec.to_builtins(manifest) | {"files": files})
        (folder / _PUBLISHED).write(b"")
        for each in lists:
            (folder / each).remove()

    def prune(self, settings: CheckpointSettings, up_to: str) -> None:
        """Leaves those that are retained, final or set aside, and whatever is newer than `up_to`."""
        entries = self.entries()
        states = {each.name: each.manifest.state for each in entries if each.manifest and not each.set_aside}
        kept = retained(states, settings) | {each.name for each in entries if each.set_aside or each.is_final}
        self._remove(name for name in self._names() if name <= up_to and name not in kept)

    def prune_unpublished(self, keep: int) -> None:
        """For an island's scratch folder, which never gets a manifest."""
        self._remove(self._names()[:-keep])

    def entry(self, name: str) -> StoredCheckpoint | None:
        folder = self.directory / name
        manifest = None
        note = None
        present = folder.entries()
        try:
            fields = read_document(folder / _MANIFEST, "checkpoint")
            if fields:
                manifest = msgspec.convert(fields, CheckpointManifest)
            elif _PUBLISHED in present and _PUBLISHED in folder.entries():  # and it is not being pruned
                note = f"{_MANIFEST} is missing"
            else:
                return None
        except (DamageError, msgspec.ValidationError) as error:
            note = f"{_MANIFEST}: {str(error).rpartition('is damaged: ')[2].rstrip('.')}"
        reason = (folder / _SET_ASIDE).read() if _SET_ASIDE in present else None
        set_aside = None if reason is None else reason.decode(errors="replace") or "unknown"
        return StoredCheckpoint(name, manifest, note, set_aside, is_final=_FINAL in present)

    def _names(self) -> list[str]:
        return sorted(filter(is_checkpoint_name, self.directory.entries()))

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(StorageError):
                (self.directory / name / _PUBLISHED).remove()
                (self.directory / name / _MANIFEST).remove()
                (self.directory / name).remove()
