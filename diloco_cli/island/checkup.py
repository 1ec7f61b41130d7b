"""Measures this host's devices. Each figure is the best of a few tries, since noise only ever slows one down."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_TRIES = 5


def best_seconds(work: Callable[[], object], tries: int = _TRIES) -> float:
    """After one try that compiles, connects or fills a cache."""
    times = []
    for _ in range(tries + 1):
        began = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - began)
    return min(times[1:])


def teraflops(device: Any) -> float:
    side, dtype = (1024, jnp.float32) if device.platform == "cpu" else (8192, jnp.bfloat16)
    # Random, since a chip that multiplies constants draws less power, and is throttled less.
    matrix = jax.device_put(np.random.default_rng(0).standard_normal((side, side), np.float32).astype(dtype), device)
    product = jax.jit(jnp.matmul)
    return 2 * side**3 / best_seconds(lambda: product(matrix, matrix)) / 1e12


def memory_bytes(device: Any) -> int:
    return (device.memory_stats() or {}).get("bytes_limit") or psutil.virtual_memory().total


def memory_gigabytes_per_second(device: Any) -> float:
    values = jnp.zeros(2**24 if device.platform == "cpu" else 2**28, jnp.float32, device=device)
    increment = jax.jit(lambda x: x + 1, donate_argnums=0)

    def read_and_write() -> jax.Array:
        nonlocal values
        return (values := increment(values))

    return 2 * values.nbytes / best_seconds(read_and_write) / 1e9


def all_reduce_gigabytes_per_second(devices: Sequence[Any]) -> float:
    """What each device sends, in a ring."""
    mesh, each = Mesh(np.array(devices), "all"), 2**20 if devices[0].platform == "cpu" else 2**26
    values = jnp.ones((len(devices), each), device=NamedSharding(mesh, PartitionSpec("all")))
    total = jax.jit(lambda x: x.sum(axis=0), out_shardings=NamedSharding(mesh, PartitionSpec()))
    return 2 * (len(devices) - 1) / len(devices) * 4 * each / best_seconds(lambda: total(values)) / 1e9
