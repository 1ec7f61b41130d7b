"""Orbax checkpoints of the syncer: the global model and the outer optimizer, as fragments."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import orbax.checkpoint as ocp

from diloco_cli.errors import InputError
from diloco_cli.store.directory import read_document, write_document
from diloco_cli.sync.layout import Layout, Tensor, Values


class SyncerState(NamedTuple):
    """One flat float32 array per fragment, in each."""

    values: list[Values]
    momentum: list[Values]
    error: list[Values]  # what compression has held back


def model_hash(layout: Layout, fragments: Sequence[Values]) -> str:
    """SHA-256 over each tensor's name and float32 bytes, in order of name. The cut does not enter into it."""
    digest = hashlib.sha256()
    for tensor in layout.tensors:
        digest.update(tensor.name.encode())
        for piece in layout.pieces(tensor, fragments):
            digest.update(piece.reshape(-1).data)
    return digest.hexdigest()


def save(directory: Path, layout: Layout, state: SyncerState, rounds: int, tokens: int) -> Path:
    """The manifest is written last: a checkpoint without one does not exist."""
    path = directory.absolute() / f"{rounds:09d}"
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path / "syncer", state._asdict())
    tensors = [asdict(tensor) for tensor in layout.tensors]
    manifest = {"rounds": rounds, "tokens": tokens, "fragments": layout.count, "tensors": tensors}
    write_document(path / "manifest.json", "checkpoint", manifest)
    return path


def load_parameters(directory: Path) -> dict[str, Values]:
    """The global model in the newest checkpoint, by tensor name."""
    path = max(directory.absolute().glob("*/manifest.json"), default=None)
    if path is None or (manifest := read_document(path, "checkpoint")) is None:
        raise InputError(f"{directory} holds no complete checkpoint.")
    tensors = (Tensor(each["name"], tuple(each["shape"]), each["is_embedding"]) for each in manifest["tensors"])
    layout = Layout(tensors, manifest["fragments"])
    wanted = {"values": [np.empty(layout.size, np.float32)] * layout.count}
    with ocp.PyTreeCheckpointer() as checkpointer:
        restored = checkpointer.restore(path.parent / "syncer", ocp.args.PyTreeRestore(wanted, partial_restore=True))
    return layout.assemble(restored["values"])
