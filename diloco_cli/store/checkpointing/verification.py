"""Whether a checkpoint is as it was written. Each check reads all that it covers, and returns what is wrong."""

import re
from collections.abc import Callable, Collection

from diloco_cli.errors import DamageError, InputError, warn
from diloco_cli.store.checkpointing.checkpoints import CheckpointManifest, Checkpoints, StoredCheckpoint, array_name
from diloco_cli.store.checkpointing.integrity import first_difference
from diloco_cli.store.checkpointing.orbax_folders import lacks_index

Check = Callable[[Checkpoints, StoredCheckpoint], str | None]


def damage_to_anything(checkpoints: Checkpoints, entry: StoredCheckpoint) -> str | None:
    manifest = entry.manifest
    if not manifest:
        return entry.note
    # An island that cannot reach the run's directory has saved on a disk of its own.
    islands = (each for each in manifest.islands if manifest.files or checkpoints.has(entry.name, each))
    return _damage(checkpoints, entry.name, manifest, {*manifest.model_folders, *islands})


def damage_to_training(checkpoints: Checkpoints, entry: StoredCheckpoint) -> str | None:
    each = entry.manifest
    return _damage(checkpoints, entry.name, each, each.needed_folders) if each else entry.note


def damage_beside_rows(checkpoints: Checkpoints, entry: StoredCheckpoint) -> str | None:
    """To training, but for the syncer's folders."""
    manifest = entry.manifest
    if not manifest:
        return entry.note
    return _damage(checkpoints, entry.name, manifest, {*manifest.needed_folders} - {*manifest.parts})


def damage_to_model(checkpoints: Checkpoints, entry: StoredCheckpoint) -> str | None:
    each = entry.manifest
    return _damage(checkpoints, entry.name, each, each.model_folders) if each else entry.note


def verify_folder(checkpoints: Checkpoints, name: str, folder: str) -> None:
    """For a process that is about to load it. An island's scratch folder has no manifest to compare with."""
    entry = checkpoints.entry(name)
    manifest = entry.manifest if entry else None
    if manifest and manifest.files and (damage := _damage(checkpoints, name, manifest, [folder])):
        raise checkpoints.damaged(name, damage)


def choose(checkpoints: Checkpoints, name: str | None, remedy: str, *checks: Check) -> StoredCheckpoint | None:
    """The one of that name, or else the newest. `remedy` is the command that names another one.

    The newest must pass the first of the `checks`, and one that is named only the last.
    """
    entries = [each for each in reversed(checkpoints.entries()) if name or not each.set_aside]
    chosen = next((each for each in entries if name in (None, each.name)), None)
    if not chosen:
        if name:
            known = ", ".join(each.name for each in reversed(entries)) or "none"
            raise InputError(f"{checkpoints.directory} has no checkpoint {name}. It has {known}.")
        return None
    damage = checks[-1 if name else 0](checkpoints, chosen)
    if damage:
        if checkpoints.entry(chosen.name) is None:  # a live run has pruned it meanwhile
            return choose(checkpoints, name, remedy, *checks)
        in_line = [each for each in entries if not each.set_aside]
        other = next((each.name for check in checks for each in in_line if not check(checkpoints, each)), None)
        way_out = f"To use the newest one that can serve: {remedy} {other}" if other else "No other is intact."
        raise DamageError(f"{checkpoints.damaged(chosen.name, damage)} {way_out}")
    for each in (each for each in entries if each.note and not each.set_aside):
        warn(f"{checkpoints.damaged(each.name, str(each.note))} It is not needed.")
    return chosen


def _damage(checkpoints: Checkpoints, name: str, manifest: CheckpointManifest, folders: Collection[str]) -> str | None:
    if manifest.files:
        files = {path: each for path, each in manifest.files.items() if re.split("[/.]", path)[0] in folders}
        for folder in sorted(folders):
            if lacks_index(folder, files):
                return f"{folder} was saved without the index of its arrays, and cannot be loaded"
        return first_difference(checkpoints.directory / name, files)
    from diloco_cli.algorithm.checksum import checksum  # JAX is slow to import

    for folder in sorted(folders):  # of format 1, which has checksums only of the syncer's fragments
        try:
            arrays = checkpoints.load(name, folder)
        except DamageError:
            return f"{folder} cannot be read"
        for index in manifest.parts.get(folder, ()):
            if int(checksum(arrays[array_name(index)][None], 0)) != manifest.revisions[index].checksum:
                return f"fragment {index} does not match its checksum"
    return None
