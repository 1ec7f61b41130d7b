"""The syncer's part of a checkpoint. Each shard saves its own rows, and any portion can be read from any such set."""

from collections.abc import Mapping, Sequence

import numpy as np

from diloco_cli.algorithm.fragments import FragmentState, Layout, Values
from diloco_cli.algorithm.portions import Portion
from diloco_cli.protocol.actions import FinishCheckpoint
from diloco_cli.store.checkpointing import orbax_folders
from diloco_cli.store.checkpointing.checkpoints import CheckpointManifest, Checkpoints, array_name
from diloco_cli.store.checkpointing.verification import verify_folder


def part_folder(part: int, shard: int | None) -> str:
    """Returns the name of the folder of one part of a checkpoint. `shard` is None if the syncer has only one."""
    return f"syncer-{part}" if shard is None else f"syncer-{part}-shard-{shard}"


def save_rows(checkpoints: Checkpoints, name: str, folder: str, states: Mapping[int, FragmentState]) -> None:
    """Saves the arrays of these fragments' states as one folder of the checkpoint."""
    arrays = {}
    for fragment, state in states.items():
        for kind, array in state._asdict().items():
            if array is not None:
                arrays[array_name(fragment, kind)] = array
    checkpoints.save(name, folder, arrays)


def manifest_of(saved: FinishCheckpoint, shards: Sequence[Portion]) -> CheckpointManifest:
    """Returns the manifest of a checkpoint in which each shard has saved its portion of each part."""
    assert saved.state is not None
    is_sharded = len(shards) > 1
    fragments_by_folder = {}
    spans_by_folder = {}
    for part, fragments in enumerate(saved.parts):
        for shard, portion in enumerate(shards):
            folder = part_folder(part, shard if is_sharded else None)
            fragments_by_folder[folder] = fragments
            if is_sharded:
                spans_by_folder[folder] = tuple(portion.spans)
    tensors = shards[0].layout.tensors
    return CheckpointManifest(
        tensors, saved.revisions, fragments_by_folder, saved.islands, saved.state, rows=spans_by_folder
    )


def portion_in(folder: str, manifest: CheckpointManifest, layout: Layout) -> Portion:
    """Returns the portion of each fragment's rows that this folder of the syncer holds."""
    return Portion(layout, manifest.rows[folder]) if manifest.rows else Portion.whole(layout)


class SavedRows:
    """Reads one portion of the fragments in a checkpoint. Only the chunks that hold its rows are read."""

    def __init__(self, checkpoints: Checkpoints, name: str, portion: Portion) -> None:
        self._checkpoints = checkpoints
        self.name = name
        self._portion = portion
        entry = checkpoints.entry(name)
        if not (entry and entry.manifest):
            raise checkpoints.damaged(name, "it has no manifest")
        self._manifest = entry.manifest
        self._verified: set[str] = set()

    def verify(self, fragment: int) -> None:
        """Verifies every file of the folders that hold this portion of the fragment, each folder only once."""
        for folder in self._sources(fragment).keys() - self._verified:
            verify_folder(self._checkpoints, self.name, folder)
            self._verified.add(folder)

    def read(self, fragment: int, kind: str) -> Values | None:
        """Returns this portion of one field of the fragment's `FragmentState`.

        A plug-in's optimizer has a state of any size, or none at all, for which this returns None.
        """
        array = array_name(fragment, kind)
        wanted = self._portion
        values = np.empty(wanted.size, np.float32)
        for folder, saved in self._sources(fragment).items():
            with self._checkpoints.reading(self.name, folder) as path:
                if saved.spans == wanted.spans:
                    whole = orbax_folders.read_slices(path, array, [slice(None)], may_be_absent=kind == "momentum")
                    return next(whole, None)
                shared = saved & wanted
                places = wanted.places(shared)
                slices = orbax_folders.read_slices(path, array, saved.places(shared))
                for place, rows in zip(places, slices, strict=True):
                    values[place] = rows
        return values

    def _sources(self, fragment: int) -> dict[str, Portion]:
        """Returns the folders that hold any of these rows of the fragment, each with the portion that it holds."""
        folders = (folder for folder, fragments in self._manifest.parts.items() if fragment in fragments)
        portions = {folder: portion_in(folder, self._manifest, self._portion.layout) for folder in folders}
        return {folder: saved for folder, saved in portions.items() if (saved & self._portion).size}
