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
from diloco_cli.spec.hardware import GIGABIT_BYTES
from diloco_cli.spec.sections import MAX_STREAMS, Network
from diloco_cli.spec.topology import Shape
from diloco_cli.spec.weights import FLOAT32_BYTES
from diloco_cli.store.files.formats import read_document, write_document
from diloco_cli.store.files.location import Location, temporary_name
from diloco_cli.store.personal import state_folder
from diloco_cli.train.timing import host_name
from diloco_cli.transport.file_service import RemoteLocation
from diloco_cli.transport.framing import CHUNK_BYTES
from diloco_cli.transport.striping import stream_count

TOLERANCE = 0.7  # a device is flagged below this share of its baseline or of its peers
_STORAGE_BYTES = 2**26
_CALLS_PER_STREAM = 4  # enough chunks to fill a TCP window
_SLOW_START_ROUND_TRIPS = 20


class Reading(NamedTuple):
    """One measured figure, such as the speed of a device's matrix products."""

    subject: str  # a device, or "devices", "storage" or "link"
    measure: str
    value: float
    unit: str

    @property
    def key(self) -> str:
        """The name under which a baseline stores this reading."""
        return f"{self.subject}: {self.measure}"

    @property
    def is_of_a_device(self) -> bool:
        return self.subject not in ("storage", "link")


def measure_devices(shape: Shape, is_quick: bool) -> Iterator[Reading]:
    """Yields the readings of this host's devices. A quick look leaves out the speed of memory and of an all-reduce."""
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
    """Yields the speeds of writing and reading a file in the folder. On a disk, the read may come from a cache."""
    file = folder / temporary_name("doctor")
    content = os.urandom(_STORAGE_BYTES)
    try:
        began = time.perf_counter()
        file.write(content)
        written = time.perf_counter()
        file.read()
        read_seconds = time.perf_counter() - written
        write_seconds = written - began
        yield Reading("storage", "write", len(content) / write_seconds / 1e9, "GB/s")
        yield Reading("storage", "read", len(content) / read_seconds / 1e9, "GB/s")
    finally:
        file.remove()


def measure_link(dial: Callable[[], RemoteLocation], network: Network) -> Iterator[Reading]:
    """Yields the readings of the link to the syncer, over as many TCP connections as a large model would use."""
    syncer = dial()
    round_trip = best_seconds(lambda: syncer.echo(0, 0))
    large_payload_bytes = MAX_STREAMS * CHUNK_BYTES
    streams = [dial() for _ in range(stream_count(network, round_trip, large_payload_bytes))]
    yield Reading("link", "round trip", 1e3 * round_trip, "ms")
    yield Reading("link", "streams", len(streams), "connections")
    yield Reading("link", "up", _gigabits_per_second(streams, round_trip, is_upwards=True), "Gbit/s")
    yield Reading("link", "down", _gigabits_per_second(streams, round_trip, is_upwards=False), "Gbit/s")


def _gigabits_per_second(streams: list[RemoteLocation], round_trip: float, is_upwards: bool) -> float:
    """Keeps all streams busy in one direction, and returns their rate once TCP's slow start is over."""
    start = time.monotonic() + 0.5 + _SLOW_START_ROUND_TRIPS * round_trip
    end = start + 1 + _SLOW_START_ROUND_TRIPS * round_trip

    def keep_busy(stream: RemoteLocation) -> float:
        """Returns the bytes that it moved between `start` and `end`. Calls grow until they queue on the link."""
        size = 2**14
        moved = 0.0
        while (sent := time.monotonic()) < end:
            if is_upwards:
                stream.echo(size, 0)
            else:
                stream.echo(0, size)
            answered = time.monotonic()
            call_seconds = answered - sent
            counted_seconds = max(0.0, min(answered, end) - max(sent, start))
            moved += size * counted_seconds / call_seconds
            if call_seconds < 0.5 + 3 * round_trip:
                size = min(2 * size, CHUNK_BYTES)
        return moved

    with ThreadPoolExecutor(_CALLS_PER_STREAM * len(streams)) as calls:
        moved_bytes = sum(calls.map(keep_busy, _CALLS_PER_STREAM * streams))
    return moved_bytes / GIGABIT_BYTES / (end - start)


def flags(readings: list[Reading], baseline: Mapping[str, float]) -> Iterator[str]:
    """Yields a sentence for each reading of a device that is well below its baseline or the median of its peers.

    Storage and links are shared, and vary too much to be held to a baseline.
    """
    device_readings = [reading for reading in readings if reading.is_of_a_device]
    for reading in device_readings:
        peers = [peer.value for peer in device_readings if peer.measure == reading.measure and peer is not reading]
        references = {
            "its baseline": baseline.get(reading.key),
            "its peers": statistics.median(peers) if peers else None,
        }
        for name, reference in references.items():
            if reference and reading.value < TOLERANCE * reference:
                share = f"{reading.value / reference:.0%} of {name}"
                yield f"{reading.key} is at {reading.value:.3g} {reading.unit}, {share} ({reference:.3g})."


def baseline_file(shape: Shape) -> Location:
    """Returns the file that holds this host's earlier readings for the shape's kind of chip."""
    return state_folder() / f"baselines/{host_name()}.{shape.chip.name}.json"


def read_baseline(file: Location) -> dict[str, float]:
    return (read_document(file, "baseline") or {}).get("readings", {})


def save_baseline(file: Location, values: Mapping[str, float]) -> None:
    write_document(file, "baseline", {"readings": values})


def check_at_start(shape: Shape, record: Callable[..., None]) -> None:
    """Measures the devices quickly as an island starts, and records what it finds.

    It only warns: whether the island keeps up is for its steps to show.
    """
    readings = list(measure_devices(shape, is_quick=True))
    try:
        problems = list(flags(readings, read_baseline(baseline_file(shape))))
    except DilocoError as error:
        problems = [str(error)]
    record("doctor", host_name=host_name(), readings=[reading._asdict() for reading in readings], flags=problems)
    for problem in problems:
        record("warning", message=f"on {host_name()}, {problem}")


def best_seconds(work: Callable[[], object], tries: int = 5) -> float:
    """Returns the shortest time that `work` takes, after an uncounted try that compiles, connects or fills a cache."""
    times = timeit.repeat(lambda: jax.block_until_ready(work()), number=1, repeat=tries + 1)
    return min(times[1:])


def teraflops(device: Any) -> float:
    """Returns the speed at which the device multiplies two large square matrices."""
    is_cpu = device.platform == "cpu"
    side = 1024 if is_cpu else 8192
    dtype = jnp.float32 if is_cpu else jnp.bfloat16
    # The values are random, since a chip that multiplies constants draws less power, and is throttled less.
    matrix = jax.device_put(np.random.default_rng(0).standard_normal((side, side), np.float32).astype(dtype), device)
    product = jax.jit(jnp.matmul)
    return 2 * side**3 / best_seconds(lambda: product(matrix, matrix)) / 1e12


def memory_bytes(device: Any) -> int:
    """Returns the memory that JAX may use on the device, or the machine's if the device states no limit."""
    return (device.memory_stats() or {}).get("bytes_limit") or psutil.virtual_memory().total


def memory_gigabytes_per_second(device: Any) -> float:
    """Returns the bytes that the device reads and writes in a second, as it updates a large array in place."""
    values = jnp.zeros(2**24 if device.platform == "cpu" else 2**28, jnp.float32, device=device)
    increment = jax.jit(lambda x: x + 1, donate_argnums=0)

    def read_and_write() -> jax.Array:
        nonlocal values
        values = increment(values)
        return values

    return 2 * values.nbytes / best_seconds(read_and_write) / 1e9


def all_reduce_gigabytes_per_second(devices: Sequence[Any]) -> float:
    """Times an all-reduce, and returns the rate at which each device must have sent if they form a ring."""
    mesh = Mesh(np.array(devices), "all")
    count = len(devices)
    values_per_device = 2**20 if devices[0].platform == "cpu" else 2**26
    values = jnp.ones((count, values_per_device), device=NamedSharding(mesh, PartitionSpec("all")))
    total = jax.jit(lambda x: x.sum(axis=0), out_shardings=NamedSharding(mesh, PartitionSpec()))
    sent_bytes = 2 * (count - 1) / count * FLOAT32_BYTES * values_per_device
    return sent_bytes / best_seconds(lambda: total(values)) / 1e9
