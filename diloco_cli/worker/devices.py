"""The devices of this machine that each process gets: fake CPU devices, by way of XLA_FLAGS, or GPUs."""

import functools
import itertools
import os
import re
import subprocess
from collections.abc import Iterator

from diloco_cli.errors import InputError
from diloco_cli.spec.hardware import Chip
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import IslandSpec
from diloco_cli.store.location import absolute, is_url

_FLAG = "--xla_force_host_platform_device_count"
_PATTERN = re.compile(rf"(?<!\S){_FLAG}=(\S*)")


def flagged_count(flags: str) -> int | None:
    if not (values := _PATTERN.findall(flags)):
        return None
    if not re.fullmatch(r"[1-9][0-9]*", values[-1]):
        raise InputError(f"XLA_FLAGS has {_FLAG}={values[-1]}, which must be a whole number from 1 up.")
    return int(values[-1])


def with_count(flags: str, count: int) -> str:
    """The user's other flags are kept."""
    return f"{_PATTERN.sub('', flags).strip()} {_FLAG}={count}".strip()


def cpu_devices(count: int) -> dict[str, str]:
    return {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": with_count(os.environ.get("XLA_FLAGS", ""), count)}


def raised_count(devices: int) -> Iterator[str]:
    """A line to say so, if that is more than the user's flags ask for."""
    if (flagged := flagged_count(os.environ.get("XLA_FLAGS", ""))) is not None and flagged < devices:
        yield f"XLA_FLAGS sets a device count of {flagged}; raising it to {devices} for each island."


def gpu_environment(spec: RunSpec, island: IslandSpec, host: int) -> dict[str, str]:
    """Islands take GPUs in turn, and share them once each is taken."""
    each = island.shape.devices // island.shape.hosts
    if island.shape.chip.platform == "cpu":
        return {}
    earlier = itertools.takewhile(lambda other: other.name != island.name, spec.islands)
    first = sum(other.shape.devices for other in earlier if other.shape.chip.platform == "gpu") + host * each
    chosen = itertools.islice(itertools.cycle(gpus()), first, first + each)
    # By default JAX takes most of a GPU's memory at once.
    preallocate = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return {"CUDA_VISIBLE_DEVICES": ",".join(chosen), "XLA_PYTHON_CLIENT_PREALLOCATE": preallocate}


def cannot_start(spec: RunSpec) -> list[str]:
    """Why this machine cannot start the run's islands."""
    problems = []
    for shape in (spec.computing(island.shape) for island in spec.islands):
        if shape.chip.platform == "tpu":
            problems.append(
                f"platform={spec.platform.name} starts islands on this machine's CPU and GPUs, not on {shape.slice}."
            )
        elif shape.chip.platform == "gpu" and shape.devices > len(gpus()):
            problems.append(f"An island needs {shape.devices} of this machine's GPUs, but it has {len(gpus())}.")
    return list(dict.fromkeys(problems))


@functools.cache
def gpus() -> tuple[str, ...]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return tuple(name for name in visible.replace(" ", "").split(",") if name not in ("", "-1"))
    try:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return tuple(subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout.split())
    except (OSError, subprocess.SubprocessError):
        return ()


def set_up_jax(spec: RunSpec, fake_devices: int) -> None:
    """Before anything has used a device."""
    import jax  # here, so that checking a config does without it

    os.environ |= cpu_devices(fake_devices)
    if spec.compile_cache:
        jax.config.update("jax_compilation_cache_dir", absolute(spec.compile_cache))
        if is_url(spec.compile_cache):  # the GPU compiler would keep files of its own there, and knows no URL
            jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def start_single_device(spec: RunSpec, chip: Chip) -> None:
    """For training in this very process."""
    from diloco_cli.train import allocator, runtime  # here, so that checking a config does without JAX

    if chip.platform == "cpu":
        allocator.keep_freed_memory(devices=1)
    set_up_jax(spec, fake_devices=1)
    runtime.start(chip, spec.failure, rank=None)
