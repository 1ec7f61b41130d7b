"""The devices of this machine that a process gets. Fake CPU devices come by way of XLA_FLAGS."""

import os
import re
from collections.abc import Iterator

from diloco_cli.errors import InputError
from diloco_cli.machine import visible_gpus
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.buckets.object_stores import set_up
from diloco_cli.store.files.location import absolute, is_url
from diloco_cli.worker import gpus

_FLAG = "--xla_force_host_platform_device_count"
_PATTERN = re.compile(rf"(?<!\S){_FLAG}=(\S*)")


def flagged_count(flags: str) -> int | None:
    """Returns the number of fake CPU devices that a value of XLA_FLAGS asks for, or None if it names none."""
    values = _PATTERN.findall(flags)
    if not values:
        return None
    last_value = values[-1]
    if not re.fullmatch(r"[1-9][0-9]*", last_value):
        raise InputError(f"XLA_FLAGS has {_FLAG}={last_value}, which must be a whole number from 1 up.")
    return int(last_value)


def with_count(flags: str, count: int) -> str:
    """Returns a value of XLA_FLAGS that asks for `count` fake CPU devices, and keeps the user's other flags."""
    other_flags = _PATTERN.sub("", flags).strip()
    return f"{other_flags} {_FLAG}={count}".strip()


def cpu_devices(count: int) -> dict[str, str]:
    """Returns the environment variables that make JAX run on `count` fake CPU devices."""
    return {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": with_count(os.environ.get("XLA_FLAGS", ""), count)}


def raised_count(devices: int) -> Iterator[str]:
    """Yields a line that tells the user if an island gets more fake devices than their XLA_FLAGS ask for."""
    flagged = flagged_count(os.environ.get("XLA_FLAGS", ""))
    if flagged is not None and flagged < devices:
        yield f"XLA_FLAGS sets a device count of {flagged}; raising it to {devices} for each island."


def cannot_start(spec: RunSpec) -> list[str]:
    """Returns the reasons why this machine cannot start the run's islands, each of them once."""
    problems = []
    for island in spec.islands:
        shape = spec.computing(island.shape)
        if shape.chip.platform == "tpu":
            problems.append(
                f"platform={spec.platform.name} starts islands on this machine's CPU and GPUs, not on {shape.slice}."
            )
        elif shape.chip.platform == "gpu":
            gpu_count = len(visible_gpus())
            if shape.devices > gpu_count:
                problems.append(f"An island needs {shape.devices} of this machine's GPUs, but it has {gpu_count}.")
    return list(dict.fromkeys(problems))


def set_up_jax(spec: RunSpec, fake_devices: int) -> None:
    """Sets JAX's fake CPU devices and its compile cache. Call it before anything has used a device."""
    import jax  # here, so that checking a config does without JAX

    os.environ |= cpu_devices(fake_devices)
    if spec.compile_cache:
        jax.config.update("jax_compilation_cache_dir", absolute(spec.compile_cache))
        if is_url(spec.compile_cache):  # the GPU compiler would keep files of its own there, and knows no URL
            jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
            set_up(spec.compile_cache)
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def start_single_device(spec: RunSpec) -> None:
    """Starts JAX's runtime on one device, for a run that trains in this very process."""
    from diloco_cli.train import allocator, runtime  # here, so that checking a config does without JAX

    shape = spec.computing(spec.islands[0].shape)
    if shape.chip.platform == "cpu":
        allocator.keep_freed_memory(devices=1)
    gpus.take(spec, shape)
    set_up_jax(spec, fake_devices=1)
    runtime.start(shape.chip, spec, rank=None)
