"""Shares a machine's GPUs out among its islands, whichever run, sweep or command has started them."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from diloco_cli.machine import usable_memory
from diloco_cli.plan import memory
from diloco_cli.spec.hardware import GIB, Chip
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import Shape
from diloco_cli.store.files.locks import try_lock

_LOCKS = contextlib.ExitStack()  # held until the process ends
_MEMORY_SHARE_VARIABLES = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"


def take(spec: RunSpec, shape: Shape) -> None:
    """Gives this process the least used of the GPUs that suit it, and its share of their memory, before JAX starts.

    JAX normally takes its whole share at once. Taking memory on demand leaves the rest to islands that may come later,
    but it comes in regions that double in size, and a step needs most of its memory in one region. So only an island
    that can afford to waste half of its share takes memory on demand.
    """
    if shape.chip.platform != "gpu":
        return
    limit_memory(shape.chip, memory.sharing(spec, shape))
    needed_bytes = sum(memory.estimate(spec, shape, spec.weights())) * memory.islands_on_a_device(spec)
    if spec.platform.shares_machines and 2 * needed_bytes <= memory.capacity(spec, shape, syncer=0):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    cards = memory.cards_for(shape)
    if len(cards) >= shape.devices_per_host:
        names = _least_used([card.name for card in cards], shape.devices_per_host)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(names)


def limit_memory(chip: Chip, sharers: int = 1) -> None:
    """Lets JAX use as much as the plan counts on, unless the user has set a limit."""
    has_users_limit = any(variable in os.environ for variable in _MEMORY_SHARE_VARIABLES)
    if not has_users_limit:  # JAX refuses to have both variables set
        os.environ[_MEMORY_SHARE_VARIABLES[0]] = f"{chip.usable_share / sharers:.4f}"
    # XLA would pin at most 64 GiB of the host's memory, and a checkpoint's copy of eight GPUs is larger.
    os.environ.setdefault("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(usable_memory() // GIB))


def _least_used(names: Sequence[str], count: int) -> list[str]:
    """Claims the `count` GPUs that have the fewest users, until this process ends, and returns their names.

    A GPU's Nth user holds its Nth lock file. So this tries the first lock of every GPU, then the second, and so on.
    """
    folder = Path(tempfile.gettempdir(), f"diloco-gpus-{os.getuid()}")
    taken: list[str] = []
    candidates = ((user_number, name) for user_number in itertools.count() for name in names if name not in taken)
    while len(taken) < count:
        user_number, name = next(candidates)
        lock_file = folder / f"{name.replace('/', '-')}.{user_number}"
        is_claimed = _LOCKS.enter_context(try_lock(lock_file))
        if is_claimed:
            taken.append(name)
    return sorted(taken, key=names.index)
