"""Shares a machine's GPUs out among its islands, whichever run, sweep or command has started them."""

import contextlib
import functools
import itertools
import math
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from diloco_cli.machine import usable_memory
from diloco_cli.plan import memory
from diloco_cli.spec.hardware import GIB, Chip
from diloco_cli.spec.platforms import Local, OnThisMachine, Ssh
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import Shape
from diloco_cli.store.locks import try_lock

_LOCKS = contextlib.ExitStack()  # held until the process ends
_MEMORY_SHARE_VARIABLES = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"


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


def take(spec: RunSpec, shape: Shape) -> None:
    """Gives this process its GPUs and its share of their memory, before JAX starts.

    Of the GPUs that are like the island's chip, or else of all, it gets the least used.
    """
    if shape.chip.platform != "gpu":
        return
    count = shape.devices_per_host
    alike = [card for card in visible() if card.is_a(shape.chip)]
    cards = alike if len(alike) >= count else visible()
    if len(cards) >= count:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(_least_used([card.name for card in cards], count))
    _set_memory(spec, shape, _sharers(spec, shape, len(cards)))


def _sharers(spec: RunSpec, shape: Shape, cards: int) -> int:
    """Returns how many of this run's islands take turns on each of the GPUs."""
    if not isinstance(spec.platform, Local):
        return 1
    on_gpus = [island.shape for island in spec.islands if island.shape.chip.platform == "gpu"]
    has_all_cards = cards == len(visible())
    wanted = sum(other.devices for other in on_gpus if has_all_cards or other.chip == shape.chip)
    return max(1, math.ceil(wanted / max(1, cards)))


def _set_memory(spec: RunSpec, shape: Shape, sharers: int) -> None:
    """Memory that is taken on demand comes in regions that double in size, and a step needs most of its own in one.

    So only an island that can afford to waste half of its share leaves the rest to others that may come.
    """
    share = shape.chip.usable_share / sharers
    if not os.environ.keys() & _MEMORY_SHARE_VARIABLES:  # JAX refuses to have both
        os.environ[_MEMORY_SHARE_VARIABLES[0]] = f"{share:.4f}"
    needed = sum(memory.estimate(spec, shape, spec.weights())) * memory.islands_on_a_device(spec)
    may_be_joined = isinstance(spec.platform, OnThisMachine | Ssh)
    if may_be_joined and 2 * needed <= share * GIB * (shape.chip.memory_gib or 0):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # XLA would pin at most 64 GiB, and a checkpoint's copy of eight GPUs is larger.
    os.environ.setdefault("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(usable_memory() // GIB))


def _least_used(names: Sequence[str], count: int) -> list[str]:
    """A GPU's Nth user holds its Nth lock."""
    folder, taken = Path(tempfile.gettempdir(), f"diloco-gpus-{os.getuid()}"), list[str]()
    places = ((user, name) for user in itertools.count() for name in names if name not in taken)
    while len(taken) < count:
        user, name = next(places)
        if _LOCKS.enter_context(try_lock(folder / f"{name.replace('/', '-')}.{user}")):
            taken.append(name)
    return sorted(taken, key=names.index)
