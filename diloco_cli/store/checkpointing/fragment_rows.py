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
    return f"syncer-{part}" if shard is None else f"syncer-{part}-shard-{shard}"


def save_rows(checkpoints: Checkpoints, name: str, folder: str, states: Mapping[int, FragmentState]) -> None:
    arrays = {
        array_name(index, kind): each for index, state in states.items() for kind, each in state._asdict().items()
    }
    checkpoints.save(name, folder, {key: each for key, each in arrays.items() if each is not None})


def manifest_of(saved: FinishCheckpoint, shards: Sequence[Portion]) -> CheckpointManifest:
    assert saved.state is not None
    numbered = list(enumerate(shards)) if shards[1:] else [(None, shards[0])]
    folders = [(part_folder(i, shard), part, own) for i, part in enumerate(saved.parts) for shard, own in numbered]
    parts = {folder: part for folder, part, _ in folders}
    rows = {folder: tuple(own.spans) for folder, _, own in folders if shards[1:]}
    return CheckpointManifest(shards[0].layout.tensors, saved.revisions, parts, saved.islands, saved.state, rows=rows)


def portion_in(folder: str, manifest: CheckpointManifest, layout: Layout) -> Portion:
    return Portion(layout, manifest.rows[folder]) if manifest.rows else Portion.whole(layout)


class SavedRows:
    """One portion of the fragments in a checkpoint. Only the chunks that hold its rows are read."""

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
        """Reads every file of the folders that hold these rows of it."""
        for folder in self._sources(fragment).keys() - self._verified:
            verify_folder(self._checkpoints, self.name, folder)
            self._verified.add(folder)

    def read(self, fragment: int, kind: str) -> Values | None:
        """One of the fields of a `FragmentState`. A plug-in's optimizer has a state of any size, or none."""
        array = array_name(fragment, kind)
        own = self._portion
        values = np.empty(own.size, np.float32)
        for folder, saved in self._sources(fragment).items():
            with self._checkpoints.reading(self.name, folder) as path:
                if saved.spans == own.spans:
                    whole = orbax_folders.read_slices(path, array, [slice(None)], may_be_absent=kind == "momentum")
                    return next(whole, None)
                shared = saved & own
                for place, rows in zip(
                    own.places(shared), orbax_folders.read_slices(path, array, saved.places(shared)), strict=True
                ):
                    values[place] = rows
        return values

    def _sources(self, fragment: int) -> dict[str, Portion]:
        folders = (folder for folder, fragments in self._manifest.parts.items() if fragment in fragments)
        portions = {folder: portion_in(folder, self._manifest, self._portion.layout) for folder in folders}
        return {folder: saved for folder, saved in portions.items() if (saved & self._portion).size}
