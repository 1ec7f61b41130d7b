"""Checks whether a checkpoint is as it was written.

Each check reads all the files that it covers, and returns what is wrong with them, or None.
"""

import re
from collections.abc import Callable, Collection, Sequence

from diloco_cli.errors import DamageError, InputError, warn
from diloco_cli.store.checkpointing.checkpoints import CheckpointManifest, Checkpoints, StoredCheckpoint, array_name
from diloco_cli.store.checkpointing.integrity import first_difference
from diloco_cli.store.checkpointing.orbax_folders import lacks_index

Check = Callable[[Checkpoints, StoredCheckpoint], str | None]


def damage_to_anything(checkpoints: Checkpoints, entry: StoredCheckpoint) -> str | None:
    """Checks every folder of the checkpoint."""
    manifest = entry.manifest
    if not manifest:
        return entry.note
    # An island that cannot reach the run's directory has saved on a disk of its own.
    islands = (island for island in manifest.islands if manifest.files or checkpoints.has(entry.name, island))
    return _damage(checkpoints, entry.name, manifest, {*manifest.model_folders, *islands})


def damage_to_training(checkpoints: Checkpoints, entry: StoredCheckpoint) -> str | None:
    """Checks the folders that training needs in order to go on."""
    manifest = entry.manifest
    if not manifest:
        return entry.note
    return _damage(checkpoints, entry.name, manifest, manifest.needed_folders)


def damage_beside_rows(checkpoints: Checkpoints, entry: StoredCheckpoint) -> str | None:
    """Checks the folders that training needs, except the syncer's, which hold the rows."""
    manifest = entry.manifest
    if not manifest:
        return entry.note
    return _damage(checkpoints, entry.name, manifest, set(manifest.needed_folders) - set(manifest.parts))


def damage_to_model(checkpoints: Checkpoints, entry: StoredCheckpoint) -> str | None:
    """Checks the folders that hold the global model."""
    manifest = entry.manifest
    if not manifest:
        return entry.note
    return _damage(checkpoints, entry.name, manifest, manifest.model_folders)


def verify_folder(checkpoints: Checkpoints, name: str, folder: str) -> None:
    """Raises DamageError if a folder that is about to be loaded differs from the manifest's list of files.

    An island's scratch folder has no manifest to compare with, and passes.
    """
    entry = checkpoints.entry(name)
    manifest = entry.manifest if entry else None
    if not manifest or not manifest.files:
        return
    damage = _damage(checkpoints, name, manifest, [folder])
    if damage:
        raise checkpoints.damaged(name, damage)


def choose(checkpoints: Checkpoints, name: str | None, remedy: str, *checks: Check) -> StoredCheckpoint | None:
    """Returns the checkpoint of that name, or else the newest, or None if there is none. It refuses a damaged one.

    The newest must pass the first of the `checks`, and one that is named only the last.
    `remedy` is the command or flag with which the user can name another checkpoint.
    """
    newest_first = [entry for entry in reversed(checkpoints.entries()) if name or not entry.set_aside]
    chosen = next((entry for entry in newest_first if name is None or entry.name == name), None)
    if not chosen:
        if name:
            known = ", ".join(entry.name for entry in reversed(newest_first)) or "none"
            raise InputError(f"{checkpoints.directory} has no checkpoint {name}. It has {known}.")
        return None

    not_set_aside = [entry for entry in newest_first if not entry.set_aside]
    check = checks[-1] if name else checks[0]
    damage = check(checkpoints, chosen)
    if damage:
        if checkpoints.entry(chosen.name) is None:  # a live run has pruned it meanwhile
            return choose(checkpoints, name, remedy, *checks)
        intact = _first_to_pass(checkpoints, not_set_aside, checks)
        way_out = f"To use the newest one that can serve: {remedy} {intact}" if intact else "No other is intact."
        raise DamageError(f"{checkpoints.damaged(chosen.name, damage)} {way_out}")

    for entry in not_set_aside:
        if entry.note:
            warn(f"{checkpoints.damaged(entry.name, entry.note)} It is not needed.")
    return chosen


def _first_to_pass(checkpoints: Checkpoints, entries: list[StoredCheckpoint], checks: Sequence[Check]) -> str | None:
    """Returns the name of the first entry that passes the first check, or failing that the next check."""
    for check in checks:
        for entry in entries:
            if not check(checkpoints, entry):
                return entry.name
    return None


def _damage(checkpoints: Checkpoints, name: str, manifest: CheckpointManifest, folders: Collection[str]) -> str | None:
    """Returns what is wrong with these folders of the checkpoint, or None."""
    if not manifest.files:
        return _damage_in_format_1(checkpoints, name, manifest, folders)
    files = {path: listed for path, listed in manifest.files.items() if _folder_of(path) in folders}
    for folder in sorted(folders):
        if lacks_index(folder, files):
            return f"{folder} was saved without the index of its arrays, and cannot be loaded"
    return first_difference(checkpoints.directory / name, files)


def _folder_of(path: str) -> str:
    """Returns the folder that a listed file belongs to. An island's snapshot, `island-0.place`, counts as its own."""
    return re.split("[/.]", path)[0]


def _damage_in_format_1(
    checkpoints: Checkpoints, name: str, manifest: CheckpointManifest, folders: Collection[str]
) -> str | None:
    """Loads each folder, since format 1 lists no files, and has checksums only of the syncer's fragments."""
    from diloco_cli.algorithm.checksum import checksum  # JAX is slow to import

    for folder in sorted(folders):
        try:
            arrays = checkpoints.load(name, folder)
        except DamageError:
            return f"{folder} cannot be read"
        for fragment in manifest.parts.get(folder, ()):
            values = arrays[array_name(fragment)]
            if int(checksum(values[None], 0)) != manifest.revisions[fragment].checksum:
                return f"fragment {fragment} does not match its checksum"
    return None
