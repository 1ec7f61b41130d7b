"""The cores, memory and GPUs that this process may use."""

import functools
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def usable_cores() -> int:
    """Returns how many cores this process may run on. A scheduler may have given it only some of the machine's."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def usable_memory() -> int:
    """Returns the bytes of memory that this process may use. A container may have less than its machine."""
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return min(psutil.virtual_memory().total, sys.maxsize if limit == "max" else int(limit))


class Card(NamedTuple):
    """One of this machine's GPUs. A figure that is not known is zero."""

    name: str  # as CUDA_VISIBLE_DEVICES takes it
    memory_gib: float = 0
    compute_capability: float = 0


@functools.cache
def visible_gpus() -> tuple[Card, ...]:
    """Returns the GPUs that CUDA_VISIBLE_DEVICES names or, if that is unset, those that nvidia-smi finds."""
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    if names is not None:
        return tuple(Card(name) for name in names.replace(" ", "").split(",") if name not in ("", "-1"))
    try:
        query = ["nvidia-smi", "--query-gpu=uuid,memory.total,compute_cap", "--format=csv,noheader,nounits"]
        lines = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return ()
    # A GPU that shares the host's memory shows no size of its own.
    rows = (line.replace("[N/A]", "0").split(", ") for line in lines)
    return tuple(Card(uuid, float(mebibytes) / 1024, float(capability)) for uuid, mebibytes, capability in rows)
