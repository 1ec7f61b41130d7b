"""Measures a machine, and holds it against its baseline, its own other devices and what a run needs."""

import os
import statistics
import time
import timeit
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from diloco_cli.errors import DilocoError
from diloco_cli.spec.sections import MAX_STREAMS, Network
from diloco_cli.spec.topology import Shape
from diloco_cli.store.files.formats import read_document, write_document
from diloco_cli.store.files.location import Location, temporary_name
from diloco_cli.store.paths import location_of
from diloco_cli.train.timing import host_name
from diloco_cli.transport.file_service import RemoteLocation
from diloco_cli.transport.framing import CHUNK_BYTES
from diloco_cli.transport.striping import stream_count

TOLERANCE = 0.7  # of its baseline or its peers, below which a device is flagged
_STORAGE_BYTES = 2**26
_CALLS_PER_STREAM = 4  # enough chunks to fill a TCP window
_SLOW_START_ROUND_TRIPS = 20


class Reading(NamedTuple):
    subject: str  # a device, or "devices", "storage" or "link"
    measure: str
    value: float
    unit: str

    @property
    def key(self) -> str:
        return f"{self.subject}: {self.measure}"

    @property
    def is_of_a_device(self) -> bool:
        return self.subject not in ("storage", "link")


def measure_devices(shape: Shape, is_quick: bool) -> Iterator[Reading]:
    devices = jax.local_devices()[: shape.devices]
    for number, device in enumerate(devices):
        name = f"{device.platform}:{number}"
        yield Reading(name, "matrix products", teraflops(device), "TFLOP/s")
        yield Reading(name, "memory", memory_bytes(device) / 2**30, "GiB")
        if not is_quick:
            yield Reading(name, "memory speed", memory_gigabytes_per_second(device), "GB/s")
    if len(devices) > 1 and not is_quick:
        yield Reading(f"{len(devices)} devices", "all-reduce", all_reduce_gigabytes_per_second(devices), "GB/s")


def measure_storage(folder: Location) -> Iterator[Reading]:
    """On a disk, the read may come from the system's cache."""
    file = folder / temporary_name("doctor")
    content = os.urandom(_STORAGE_BYTES)
    try:
        began = time.perf_counter()
        file.write(content)
        written = time.perf_counter()
        file.read()
        for measure, seconds in {"write": written - began, "read": time.perf_counter() - written}.items():
            yield Reading("storage", measure, len(content) / seconds / 1e9, "GB/s")
    finally:
        file.remove()


def measure_link(dial: Callable[[], RemoteLocation], network: Network) -> Iterator[Reading]:
    """Over as many TCP connections as an island with a large model would use."""
    syncer = dial()
    round_trip = best_seconds(lambda: syncer.echo(0, 0))
    streams = [dial() for _ in range(stream_count(network, round_trip, MAX_STREAMS * CHUNK_BYTES))]
    yield Reading("link", "round trip", 1e3 * round_trip, "ms")
    yield Reading("link", "streams", len(streams), "connections")
    for measure in ("up", "down"):
        yield Reading("link", measure, _gigabits_per_second(streams, round_trip, measure == "up"), "Gbit/s")


def _gigabits_per_second(streams: list[RemoteLocation], round_trip: float, is_upwards: bool) -> float:
    start = time.monotonic() + 0.5 + _SLOW_START_ROUND_TRIPS * round_trip
    end = start + 1 + _SLOW_START_ROUND_TRIPS * round_trip

    def keep_busy(stream: RemoteLocation) -> float:
        """Returns the bytes that it moved between `start` and `end`. Calls grow until they queue on the link."""
        size = 2**14
        moved = 0.0
        while (sent := time.monotonic()) < end:
            stream.echo(size * is_upwards, size * (not is_upwards))
            answered = time.monotonic()
            moved += size * max(0.0, min(answered, end) - max(sent, start)) / (answered - sent)
            size = min(2 * size, CHUNK_BYTES) if answered - sent < 0.5 + 3 * round_trip else size
        return moved

    with ThreadPoolExecutor(_CALLS_PER_STREAM * len(streams)) as calls:
        return 8e-9 * sum(calls.map(keep_busy, _CALLS_PER_STREAM * streams)) / (end - start)


def flags(readings: list[Reading], baseline: Mapping[str, float]) -> Iterator[str]:
    """Storage and links are shared, and vary too much to be held to a baseline."""
    of_devices = [each for each in readings if each.is_of_a_device]
    for reading in of_devices:
        peers = [each.value for each in of_devices if each.measure == reading.measure and each is not reading]
        references = {"its baseline": baseline.get(reading.key), "its peers": peers and statistics.median(peers)}
        for name, reference in references.items():
            if reference and reading.value < TOLERANCE * reference:
                share = f"{reading.value / reference:.0%} of {name}"
                yield f"{reading.key} is at {reading.value:.3g} {reading.unit}, {share} ({reference:.3g})."


def baseline_file(shape: Shape) -> Location:
    folder = location_of(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
    return folder / f"diloco/baselines/{host_name()}.{shape.chip.name}.json"


def read_baseline(file: Location) -> dict[str, float]:
    return (read_document(file, "baseline") or {}).get("readings", {})


def save_baseline(file: Location, values: Mapping[str, float]) -> None:
    write_document(file, "baseline", {"readings": values})


def check_at_start(shape: Shape, record: Callable[..., None]) -> None:
    """It only warns: whether the island keeps up is for its steps to show."""
    readings = list(measure_devices(shape, is_quick=True))
    try:
        problems = list(flags(readings, read_baseline(baseline_file(shape))))
    except DilocoError as error:
        problems = [str(error)]
    record("doctor", host_name=host_name(), readings=[each._asdict() for each in readings], flags=problems)
    for problem in problems:
        record("warning", message=f"on {host_name()}, {problem}")


def best_seconds(work: Callable[[], object], tries: int = 5) -> float:
    """After one try that compiles, connects or fills a cache."""
    return min(timeit.repeat(lambda: jax.block_until_ready(work()), number=1, repeat=tries + 1)[1:])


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
        values = increment(values)
        return values

    return 2 * values.nbytes / best_seconds(read_and_write) / 1e9


def all_reduce_gigabytes_per_second(devices: Sequence[Any]) -> float:
    """What each device sends, in a ring."""
    mesh = Mesh(np.array(devices), "all")
    each = 2**20 if devices[0].platform == "cpu" else 2**26
    values = jnp.ones((len(devices), each), device=NamedSharding(mesh, PartitionSpec("all")))
    total = jax.jit(lambda x: x.sum(axis=0), out_shardings=NamedSharding(mesh, PartitionSpec()))
    return 2 * (len(devices) - 1) / len(devices) * 4 * each / best_seconds(lambda: total(values)) / 1e9
