"""Shares a machine's GPUs out among its islands, whichever run, sweep or command has started them."""

import contextlib
import functools
import itertools
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from diloco_cli.spec.hardware import Chip
from diloco_cli.spec.platforms import OnThisMachine, Ssh
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.locks import try_lock

_LOCKS = contextlib.ExitStack()  # held until the process ends


class Card(NamedTuple):
    name: str  # as CUDA_VISIBLE_DEVICES takes it
    memory_gib: float = 0
    compute_capability: float = 0

    def is_a(self, chip: Chip) -> bool:
        is_as_large = abs(self.memory_gib / (chip.memory_gib or 1) - 1) < 0.1
        return is_as_large and self.compute_capability == chip.compute_capability


@functools.cache
def visible() -> tuple[Card, ...]:
    if (names := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return tuple(Card(name) for name in names.replace(" ", "").split(",") if name not in ("", "-1"))
    try:
        query = ["nvidia-smi", "--query-gpu=uuid,memory.total,compute_cap", "--format=csv,noheader,nounits"]
        lines = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return ()
    rows = (line.replace("[N/A]", "0").split(", ") for line in lines)  # one that shares the host's memory has none
    return tuple(Card(uuid, float(mebibytes) / 1024, float(capability)) for uuid, mebibytes, capability in rows)


def take(spec: RunSpec, chip: Chip, count: int) -> None:
    """Before JAX starts. Of the GPUs that are like the chip, or else of all, this process gets the least used."""
    if chip.platform != "gpu":
        return
    if isinstance(spec.platform, OnThisMachine | Ssh):  # another island may come to share them
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    alike = [card for card in visible() if card.is_a(chip)]
    if len(cards := alike if len(alike) >= count else visible()) >= count:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(_least_used([card.name for card in cards], count))


def _least_used(names: Sequence[str], count: int) -> list[str]:
    """A GPU's Nth user holds its Nth lock."""
    folder, taken = Path(tempfile.gettempdir(), f"diloco-gpus-{os.getuid()}"), list[str]()
    places = ((user, name) for user in itertools.count() for name in names if name not in taken)
    while len(taken) < count:
        user, name = next(places)
        if _LOCKS.enter_context(try_lock(folder / f"{name.replace('/', '-')}.{user}")):
            taken.append(name)
    return sorted(taken, key=names.index)
