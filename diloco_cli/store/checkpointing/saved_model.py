"""The global model in a checkpoint."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from diloco_cli.algorithm.fragments import Layout, Values
from diloco_cli.errors import DamageError, InputError
from diloco_cli.store.checkpointing.checkpoints import PARAMETER_PREFIX, Checkpoints, array_name
from diloco_cli.store.checkpointing.fragment_rows import portion_in
from diloco_cli.store.checkpointing.verification import choose, damage_to_model
from diloco_cli.store.directory import RunDirectory

_MAX_RESTARTS = 20  # of one reading, on a newer checkpoint


class Rows(NamedTuple):
    """Consecutive rows of a tensor, from the row `first` on. A row lies along the tensor's last axis."""

    tensor: str
    first: int
    values: Values

    def copy_into(self, whole: Values) -> None:
        """Writes the rows into their place in the whole tensor."""
        count, width = self.values.shape
        whole.reshape(-1, width)[self.first : self.first + count] = self.values


class SavedModel:
    """The global model in the named checkpoint, or else in the newest. The checkpoint is verified first."""

    def __init__(self, run: RunDirectory, checkpoint: str | None = None) -> None:
        self._checkpoints = Checkpoints(run.checkpoints)
        self._requested = checkpoint
        self._choose()

    def rows(self) -> Iterator[Rows]:
        """Yields the model with one folder or tensor in memory at a time.

        If a live run prunes the checkpoint meanwhile, all rows come again from the newest, and replace those so far.
        """
        for _ in range(_MAX_RESTARTS):
            try:
                yield from self._rows_of_chosen()
            except DamageError:
                if self._checkpoints.entry(self._name):
                    raise
            # Orbax takes a chunk that is gone for zeros, so even a reading that raised nothing has to be confirmed.
            if self._checkpoints.entry(self._name):
                return
            self._choose()
        raise InputError(
            f"The run prunes {self._checkpoints.directory} faster than one can be read. Stop the run, or name a "
            "milestone with --checkpoint."
        )

    def _choose(self) -> None:
        entry = choose(self._checkpoints, self._requested, "--checkpoint", damage_to_model)
        if not (entry and entry.manifest):
            raise InputError(f"{self._checkpoints.directory} holds no complete checkpoint.")
        self._name = entry.name
        self._manifest = entry.manifest

    def _rows_of_chosen(self) -> Iterator[Rows]:
        name = self._name
        manifest = self._manifest
        as_numpy = np.empty((), np.float32)
        if not manifest.revisions:  # a data-parallel run has no syncer, and its one island holds the model
            for tensor in manifest.tensors:
                wanted = {PARAMETER_PREFIX + tensor.name: as_numpy}
                (values,) = self._checkpoints.load(name, manifest.islands[0], wanted).values()
                yield Rows(tensor.name, 0, values.reshape(-1, tensor.width))

        layout = Layout(manifest.tensors, len(manifest.revisions) or 1)
        for folder, fragments in manifest.parts.items():
            arrays = self._checkpoints.load(name, folder, {array_name(fragment): as_numpy for fragment in fragments})
            portion = portion_in(folder, manifest, layout)
            for fragment, tensor in itertools.product(fragments, layout.tensors):
                for first, place in portion.rows_of(tensor, fragment):
                    yield Rows(tensor.name, first, arrays[array_name(fragment)][place].reshape(-1, tensor.width))

    def parameters(self) -> dict[str, Values]:
        """Returns the whole model in memory, by tensor name."""
        parameters = {tensor.name: np.empty(tensor.shape, np.float32) for tensor in self._manifest.tensors}
        for rows in self.rows():
            rows.copy_into(parameters[rows.tensor])
        return parameters


def model_hash(pieces: Mapping[str, Iterable[Values]]) -> str:
    """Returns SHA-256 over each tensor's name and float32 bytes, in order of name, however it is cut into pieces."""
    digest = hashlib.sha256()
    for name in sorted(pieces):
        digest.update(name.encode())
        for piece in pieces[name]:
            digest.update(np.ravel(piece).data)
    return digest.hexdigest()
