"""A run's checkpoints.

The syncer and each island write Orbax folders of their own. The manifest comes last, and publishes the checkpoint: one
without a manifest does not exist.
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
_MAX_ERROR_CHARACTERS = 200


def array_name(fragment: int, kind: str = "values") -> str:
    """Returns the name of a fragment's array in a folder of the syncer. `kind` is a field of `FragmentState`."""
    return f"{kind}_{fragment}"


def _snapshot_file(island: str) -> str:
    return f"{island}.place"


class CheckpointManifest(msgspec.Struct, frozen=True):
    """Lists what a checkpoint holds, and has the coordinator's state at the time of it."""

    tensors: tuple[Tensor, ...]
    revisions: tuple[Revision, ...] = msgspec.field(name="stamps")  # by fragment
    parts: dict[str, tuple[int, ...]]  # the fragments in each of the syncer's folders
    islands: tuple[str, ...]  # the islands that have a folder
    state: CoordinatorState = msgspec.field(name="memory")
    files: dict[str, tuple[int, int | None]] = {}  # as an `integrity.FileList`; format 1 lists none
    rows: dict[str, tuple[RowSpan, ...]] = {}  # the spans in each folder, if shards have saved them

    @property
    def model_folders(self) -> tuple[str, ...]:
        """The folders that hold the global model: the syncer's, or else, in a data-parallel run, the island's."""
        return tuple(self.parts or self.islands)

    @property
    def needed_folders(self) -> tuple[str, ...]:
        """The folders that training needs in order to go on.

        An island can start its optimizer fresh, so its folder is needed only if that also holds parameters.
        """
        islands_hold_parameters = self.state.snapshot or not self.parts
        if islands_hold_parameters:
            return (*self.parts, *self.islands)
        return tuple(self.parts)


class StoredCheckpoint(NamedTuple):
    """A published checkpoint, as far as that shows without reading its arrays."""

    name: str
    manifest: CheckpointManifest | None  # None if it is damaged
    note: str | None  # what is wrong with the manifest
    set_aside: str | None  # the reason, if it has been set aside
    is_final: bool  # the run finished with it, and was extended later


class Checkpoints:
    """The folder of a run's checkpoints. Their names sort from the oldest to the newest."""

    def __init__(self, directory: Location | Path) -> None:
        self.directory = location_of(directory)

    def entries(self) -> list[StoredCheckpoint]:
        """Returns the published checkpoints, oldest first, whether or not they are damaged or set aside."""
        entries = (self.entry(name) for name in self._names())
        return [entry for entry in entries if entry]

    def complete(self) -> dict[str, CheckpointManifest]:
        """Returns the manifests of the checkpoints that the run can go on from, by name, oldest first."""
        return {entry.name: entry.manifest for entry in self.entries() if entry.manifest and not entry.set_aside}

    def newest(self) -> str | None:
        """Returns the name of the newest checkpoint that is not set aside, even if it is damaged."""
        return next((entry.name for entry in reversed(self.entries()) if not entry.set_aside), None)

    def last_good(self) -> str | None:
        """Returns the name of the newest checkpoint from before any sign of divergence."""
        return last_good({name: manifest.state for name, manifest in self.complete().items()})

    def are_all_unpublished(self) -> bool:
        """Says whether the folder holds nothing but saves that were never completed."""
        return all(map(is_checkpoint_name, self.directory.entries())) and not self.entries()

    def newest_epoch(self) -> int:
        """Returns the highest epoch in which a save was begun, or zero."""
        return max((int(name.partition("-")[0]) for name in self._names()), default=0)

    def optimizer_states(self) -> dict[str, str]:
        """Returns, for each island, the newest checkpoint that has its optimizer's state. The newest of all is last."""
        newest = {}
        for name, manifest in self.complete().items():
            for island in manifest.islands:
                newest[island] = name
        return {island: newest[island] for island in sorted(newest, key=lambda island: newest[island])}

    def set_aside(self, name: str, reason: str) -> None:
        """Marks a checkpoint so that it is never pruned, and is used only if someone names it."""
        (self.directory / name / _SET_ASIDE).write(reason.encode())

    def keep_as_final(self, name: str) -> None:
        """Keeps a finished run's model from being pruned when the run trains on."""
        (self.directory / name / _FINAL).write(b"")

    def go_back_to(self, name: str | None, reason: str) -> list[str]:
        """Makes a checkpoint the newest by setting the later ones aside, and returns their names.

        A `name` of None stands for the run's start.
        """
        later = [entry.name for entry in self.entries() if entry.name > (name or "") and not entry.set_aside]
        for later_name in reversed(later):
            self.set_aside(later_name, reason)
        if name:
            (self.directory / name / _SET_ASIDE).remove()
        return later

    def save(self, name: str, folder: str, arrays: Arrays) -> None:
        """Writes NumPy or JAX arrays as one folder of a checkpoint. In a runtime of several hosts, all call this."""
        self.directory.guard()
        try:
            is_first_host = orbax_folders.write(absolute(str(self.directory / name / folder)), arrays)
        except Exception as error:  # those of Orbax, tensorstore and each object store
            path = str(self.directory / name)
            raise (access_failure(path, error, "written") or StorageError(path, error)) from None
        if is_first_host:
            self._list_files(name, folder)

    def _list_files(self, name: str, written: str) -> None:
        """Stores the sizes and checksums of what was just written, for `publish` to take up.

        Each writer lists its own files, since the syncer would otherwise have to read what every island has saved.
        """
        files = list_files(self.directory / name, written)
        write_document(self.directory / name / f"{written}{_FILE_LIST}", "files", {"files": files})

    def load(self, name: str, folder: str, like: Arrays | None = None) -> Arrays:
        """Returns all of a folder's arrays in NumPy, or only those that are in `like`, placed on its shardings."""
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
            # Orbax takes a file that it may not read for absent. Reading each one here raises the real error.
            for path in (self.directory / name).files(folder):
                (self.directory / name / path).read(0, 1)
            first_line = str(error).partition("\n")[0]
            raise self.damaged(name, f"{folder}: {first_line[:_MAX_ERROR_CHARACTERS]}") from None

    def has(self, name: str, folder: str) -> bool:
        return folder in (self.directory / name).entries()

    def save_snapshot(self, name: str, island: str, snapshot: IslandSnapshot) -> None:
        (self.directory / name / _snapshot_file(island)).write(msgspec.msgpack.encode(snapshot))
        self._list_files(name, _snapshot_file(island))

    def load_snapshot(self, name: str, island: str) -> IslandSnapshot:
        try:
            content = (self.directory / name / _snapshot_file(island)).read() or b""
            return msgspec.msgpack.decode(content, type=IslandSnapshot)
        except msgspec.DecodeError as error:
            raise self.damaged(name, f"{_snapshot_file(island)}: {error}") from None

    def damaged(self, name: str, detail: str) -> DamageError:
        """Returns the error to raise for a damaged checkpoint."""
        return DamageError(f"{self.directory / name} is damaged ({detail}).")

    def publish(self, name: str, manifest: CheckpointManifest) -> None:
        """Completes a checkpoint by writing its manifest, which takes up the file lists that the writers have left."""
        folder = self.directory / name
        writers = (*manifest.parts, *manifest.islands)
        list_names = [
            entry for entry in folder.entries() if entry.endswith(_FILE_LIST) and entry.partition(".")[0] in writers
        ]
        files: dict[str, Any] = {}
        for list_name in list_names:
            file_list = read_document(folder / list_name, "files") or {}
            files |= file_list["files"]

        self.adopt(name, msgspec.structs.replace(manifest, files=files))
        for list_name in list_names:
            (folder / list_name).remove()

    def adopt(self, name: str, manifest: CheckpointManifest) -> None:
        """Publishes a checkpoint whose manifest lists its files already, such as one copied from another run."""
        write_document(self.directory / name / _MANIFEST, "checkpoint", msgspec.to_builtins(manifest))
        (self.directory / name / _PUBLISHED).write(b"")

    def saved_files(self, name: str) -> list[str]:
        """Returns the files that the syncer and the islands have saved in a checkpoint, by their paths from here."""
        marks = {f"{name}/{mark}" for mark in (_MANIFEST, _PUBLISHED, _FINAL, _SET_ASIDE)}
        return [path for path in self.directory.files(name) if path not in marks]

    def prune(self, settings: CheckpointSettings, up_to: str) -> None:
        """Removes the checkpoints up to and including `up_to`, but for those that are retained, final or set aside."""
        entries = self.entries()
        states = {entry.name: entry.manifest.state for entry in entries if entry.manifest and not entry.set_aside}
        kept = retained(states, settings) | {entry.name for entry in entries if entry.set_aside or entry.is_final}
        self._remove(name for name in self._names() if name <= up_to and name not in kept)

    def prune_unpublished(self, keep: int) -> None:
        """Removes all but the newest `keep` saves of an island's scratch folder, which never get a manifest."""
        self._remove(self._names()[:-keep])

    def entry(self, name: str) -> StoredCheckpoint | None:
        """Returns the checkpoint of that name, or None if it was never published or has been pruned."""
        folder = self.directory / name
        manifest = None
        note = None
        present = folder.entries()
        try:
            fields = read_document(folder / _MANIFEST, "checkpoint")
            if fields:
                manifest = msgspec.convert(fields, CheckpointManifest)
            elif _PUBLISHED in present and _PUBLISHED in folder.entries():  # look again, in case it is being pruned
                note = f"{_MANIFEST} is missing"
            else:
                return None
        except (DamageError, msgspec.ValidationError) as error:
            cause = str(error).rpartition("is damaged: ")[2].rstrip(".")
            note = f"{_MANIFEST}: {cause}"

        set_aside = None
        reason = (folder / _SET_ASIDE).read() if _SET_ASIDE in present else None
        if reason is not None:
            set_aside = reason.decode(errors="replace") or "unknown"
        return StoredCheckpoint(name, manifest, note, set_aside, is_final=_FINAL in present)

    def _names(self) -> list[str]:
        return sorted(filter(is_checkpoint_name, self.directory.entries()))

    def _remove(self, names: Iterable[str]) -> None:
        """Removes checkpoints. Each is unpublished first, so that no reader takes a half-removed one for damaged."""
        for name in names:
            with contextlib.suppress(StorageError):
                (self.directory / name / _PUBLISHED).remove()
                (self.directory / name / _MANIFEST).remove()
                (self.directory / name).remove()
