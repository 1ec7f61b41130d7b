"""Starts an island's JAX runtime. Nothing may have used a device before."""

import math
import os
from dataclasses import dataclass

import jax

from diloco_cli.errors import DilocoError
from diloco_cli.private_apis import listen_for_cpu_collectives
from diloco_cli.spec.hardware import Chip
from diloco_cli.spec.kernels.compiler_flags import compiler_environment
from diloco_cli.spec.run import RunSpec

_JAX_PLATFORMS = {"tpu": "tpu,cpu", "gpu": "cuda,cpu", "cpu": "cpu"}
_HINTS = {
    "tpu": " Is diloco installed with its `tpu` extra? With uv, that takes `uv pip install --no-config`.",
    "gpu": " Is diloco installed with its `cuda13` extra, or with `cuda12` for a driver older than 580?",
}


@dataclass(frozen=True)
class HostRank:
    """One host's place in a runtime of several."""

    index: int
    count: int
    coordinator: str  # HOST:PORT, on the first of them
    own_host: str


def start(chip: Chip, spec: RunSpec, rank: HostRank | None) -> None:
    """Starts JAX for this chip, joined with the island's other hosts if there is a `rank`."""
    failure = spec.failure
    jax.config.update("jax_platforms", _JAX_PLATFORMS[chip.platform])
    os.environ |= compiler_environment(chip, spec.train.deterministic, os.environ)
    if rank:
        jax.config.update("jax_enable_preemption_service", False)  # the service would take SIGTERM for itself
        jax.distributed.initialize(
            rank.coordinator,
            rank.count,
            rank.index,
            cluster_detection_method="deactivate",  # detection may ask a cloud's metadata server
            coordinator_bind_address=rank.coordinator,
            initialization_timeout=math.ceil(failure.startup_seconds),
            # JAX aborts the process, so the rendezvous must notice a lost host first.
            heartbeat_timeout_seconds=math.ceil(2 * failure.heartbeat_seconds),
            shutdown_timeout_seconds=math.ceil(failure.heartbeat_seconds),
        )
        listen_for_cpu_collectives(rank.own_host)
        if chip.platform == "cpu" and jax.__version_info__ >= (0, 11):
            # CPU hosts that load a program from the cache can wait for each other's collectives forever. That happens
            # with JAX 0.12, and 0.10 is the last version that is known to be free of it.
            jax.config.update("jax_enable_compilation_cache", False)
    try:
        found = jax.default_backend()
    except RuntimeError as error:
        found = str(error).splitlines()[0]
    if found != chip.platform:
        raise DilocoError(f"JAX finds no {chip.name} here ({found}).{_HINTS.get(chip.platform, '')}")


def renumber_slices(count: int, own_slice: int, first_host: str) -> None:
    """Tells libtpu how many slices the island has left, and which of them this host is in.

    GKE describes an island as it was declared, and libtpu would wait for the slices that are missing.
    """
    _, colon, port = os.environ.get("MEGASCALE_COORDINATOR_ADDRESS", "").partition(":")
    os.environ |= {
        "MEGASCALE_NUM_SLICES": str(count),
        "MEGASCALE_SLICE_ID": str(own_slice),
        "MEGASCALE_COORDINATOR_ADDRESS": first_host + colon + port,
    }
