"""A run's checkpoints. The syncer and each island write Orbax folders of their own, and the manifest comes last:
a checkpoint without one does not exist.
"""

import contextlib
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from diloco_cli.algorithm.fragments import FragmentState, Layout, Tensor, Values
from diloco_cli.errors import InputError, StorageError
from diloco_cli.protocol.messages import Revision
from diloco_cli.protocol.state import CoordinatorState, IslandSnapshot
from diloco_cli.store import orbax_folders
from diloco_cli.store.formats import read_document, write_document
from diloco_cli.store.location import Location, absolute

Arrays = Mapping[str, Any]

PARAMETER_PREFIX = "params."  # in an island's folder, beside its optimizer state

_NAME = re.compile("[0-9]+-[0-9]+")  # an epoch and a number


class Rows(NamedTuple):
    """Some of a tensor's rows, which lie along its last axis."""

    tensor: str
    first: int
    values: Values

    def copy_into(self, whole: Values) -> None:
        whole.reshape(-1, self.values.shape[1])[self.first : self.first + len(self.values)] = self.values


class CheckpointManifest(msgspec.Struct, frozen=True):
    tensors: tuple[Tensor, ...]
    revisions: tuple[Revision, ...] = msgspec.field(name="stamps")  # by fragment
    parts: dict[str, tuple[int, ...]]  # the fragments in each of the syncer's folders
    islands: tuple[str, ...]  # the islands that have a folder
    state: CoordinatorState = msgspec.field(name="memory")


class Checkpoints:
    def __init__(self, directory: Location | Path) -> None:
        self._directory = Location.of(directory)

    def complete(self) -> dict[str, CheckpointManifest]:
        """By name, oldest first."""
        manifests = {}
        for name in self._names():
            if fields := read_document(self._directory / name / "manifest.json", "checkpoint"):
                manifests[name] = msgspec.convert(fields, CheckpointManifest)
        return manifests

    def newest(self) -> tuple[str, CheckpointManifest] | None:
        return next(reversed(self.complete().items()), None)

    def newest_epoch(self) -> int:
        return max((int(name.partition("-")[0]) for name in self._names()), default=0)

    def optimizer_states(self) -> dict[str, str]:
        """For each island, the newest checkpoint that has its optimizer's state. The newest of all is last."""
        newest = {island: name for name, manifest in self.complete().items() for island in manifest.islands}
        return dict(sorted(newest.items(), key=lambda item: item[1]))

    def save(self, name: str, folder: str, arrays: Arrays) -> None:
        """NumPy or JAX arrays. In a runtime of several hosts, all of them call this."""
        try:
            orbax_folders.write(absolute(str(self._directory / name / folder)), arrays)
        except Exception as error:  # those of Orbax, tensorstore and each object store
            raise StorageError(self._directory / name, error) from None

    def load(self, name: str, folder: str, like: Arrays | None = None) -> Arrays:
        """All of it as NumPy arrays, or those that are in `like`, onto its shardings."""
        try:
            return orbax_folders.read(absolute(str(self._directory / name / folder)), like)
        except Exception as error:  # Orbax raises plain Exceptions too
            raise self.damaged(name, f"{folder}: {str(error).splitlines()[0][:200]}") from None

    def has(self, name: str, folder: str) -> bool:
        return folder in (self._directory / name).entries()

    def save_snapshot(self, name: str, island: str, snapshot: IslandSnapshot) -> None:
        (self._directory / name / f"{island}.place").write(msgspec.msgpack.encode(snapshot))

    def load_snapshot(self, name: str, island: str) -> IslandSnapshot:
        try:
            return msgspec.msgpack.decode(
                (self._directory / name / f"{island}.place").read() or b"", type=IslandSnapshot
            )
        except msgspec.DecodeError as error:
            raise self.damaged(name, f"{island}.place: {error}") from None

    def damaged(self, name: str, detail: str) -> InputError:
        return InputError(
            f"{self._directory / name} cannot be read ({detail}). "
            "If its storage is well, it is damaged: move it away to use the one before."
        )

    def save_fragments(self, name: str, part: str, states: Mapping[int, FragmentState]) -> None:
        arrays = {f"{kind}_{index}": each for index, state in states.items() for kind, each in state._asdict().items()}
        self.save(name, part, {key: each for key, each in arrays.items() if each is not None})

    def load_fragments(self, name: str, manifest: CheckpointManifest) -> list[FragmentState]:
        states: dict[int, FragmentState] = {}
        for part, indices in manifest.parts.items():
            arrays = self.load(name, part)
            states |= {
                i: FragmentState(arrays[f"values_{i}"], arrays.get(f"momentum_{i}"), arrays[f"error_{i}"])
                for i in indices
            }
        return [states[index] for index in range(len(manifest.revisions))]

    def publish(self, name: str, manifest: CheckpointManifest) -> None:
        write_document(self._directory / name / "manifest.json", "checkpoint", msgspec.to_builtins(manifest))

    def prune(self, keep: int, up_to: str) -> None:
        """Leaves the newest complete ones, and whatever is newer than `up_to`."""
        kept = list(self.complete())[-keep:]
        self._remove(name for name in self._names() if name <= up_to and name not in kept)

    def prune_unpublished(self, keep: int) -> None:
        """For an island's scratch folder, which never gets a manifest."""
        self._remove(self._names()[:-keep])

    def model_rows(self) -> Iterator[Rows]:
        """The global model in the newest checkpoint, with one folder or tensor in memory at a time."""
        name, manifest = self._newest()
        as_numpy = np.empty((), np.float32)
        for tensor in () if manifest.revisions else manifest.tensors:  # data-parallel: its one island holds the model
            (values,) = self.load(name, manifest.islands[0], {PARAMETER_PREFIX + tensor.name: as_numpy}).values()
            yield Rows(tensor.name, 0, values.reshape(-1, tensor.width))
        layout = Layout(manifest.tensors, len(manifest.revisions) or 1)
        for part, indices in manifest.parts.items():
            arrays = self.load(name, part, {f"values_{index}": as_numpy for index in indices})
            for index, group in itertools.product(indices, layout.groups):
                for each in group.segments:
                    rows = group.of(arrays[f"values_{index}"])[each.first_row :][: each.rows_in(index)]
                    yield Rows(each.tensor.name, each.bounds[index], rows)

    def load_parameters(self) -> dict[str, Values]:
        """The global model in the newest checkpoint, by tensor name."""
        parameters = {tensor.name: np.empty(tensor.shape, np.float32) for tensor in self._newest()[1].tensors}
        for rows in self.model_rows():
            rows.copy_into(parameters[rows.tensor])
        return parameters

    def _names(self) -> list[str]:
        return sorted(filter(_NAME.fullmatch, self._directory.entries()))

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(StorageError):
                (self._directory / name / "manifest.json").remove()
                (self._directory / name).remove()

    def _newest(self) -> tuple[str, CheckpointManifest]:
        if not (newest := self.newest()):
            raise InputError(f"{self._directory} holds no complete checkpoint.")
        return newest


def model_hash(pieces: Mapping[str, Iterable[Values]]) -> str:
    """SHA-256 over each tensor's name and float32 bytes, in order of name. The cut does not enter into it."""
    digest = hashlib.sha256()
    for name in sorted(pieces):
        digest.update(name.encode())
        for piece in pieces[name]:
            digest.update(np.ravel(piece).data)
    return digest.hexdigest()
