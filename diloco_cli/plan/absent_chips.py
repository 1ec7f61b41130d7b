"""Devices that JAX can compile for, though this machine has none of them."""

from typing import Any, NamedTuple

from jax.experimental import topologies

from diloco_cli.spec.hardware import GIB, Chip
from diloco_cli.spec.topology import Shape

_TOPOLOGY_PREFIXES = {"v5p": "v5"}  # what libtpu calls a chip, where that differs from our name
_MEGACORE = ("v4", "v5p")  # the chips whose two cores act as one device
_CHIPS_IN_A_CUBE = 64
_SIDE_OF_A_FLAT_POD = 16
_KIB = 1024


class _Generation(NamedTuple):
    """The figures of a generation of GPUs.

    The limits of a multiprocessor decide which kernels compile. The other figures only steer the schedule.
    """

    shared_memory_kib: int
    threads: int
    multiprocessors: int
    gigabytes_per_second: int
    nvlinks: int


# By compute capability, with the figures of a T4, an A100, an A10, an RTX 4090, an H100, a B200 and an RTX 5090.
_GENERATIONS = {
    7.5: _Generation(64, 1024, 40, 320, 0),
    8.0: _Generation(164, 2048, 108, 2039, 12),
    8.6: _Generation(100, 1536, 72, 600, 0),
    8.9: _Generation(100, 1536, 128, 1008, 0),
    9.0: _Generation(228, 2048, 132, 3350, 18),
    10.0: _Generation(228, 2048, 148, 8000, 18),
    12.0: _Generation(100, 1536, 170, 1792, 0),
}


def absent_devices(shape: Shape) -> list[Any]:
    """Returns stand-ins for all the devices of an island of this shape."""
    return _tpus(shape) if shape.chip.platform == "tpu" else _gpus(shape)


def _tpus(shape: Shape) -> list[Any]:
    chip = shape.chip
    # Only whole cubes, and the longest sides of a flat pod, close into rings.
    if chip.torus == 3:
        wrap = [shape.slice.chips >= _CHIPS_IN_A_CUBE] * 3
    else:
        rows, columns = map(int, shape.slice.torus_shape.split("x"))
        wrap = [rows == _SIDE_OF_A_FLAT_POD, columns == _SIDE_OF_A_FLAT_POD, False]
    return topologies.get_topology_desc(
        f"{_TOPOLOGY_PREFIXES.get(chip.name, chip.name)}:{shape.slice.torus_shape}",
        platform="tpu",
        chip_config_name="megacore" if chip.name in _MEGACORE else "default",
        chips_per_host_bounds=(2, 2, 1) if shape.slice.chips > 1 else (1, 1, 1),
        num_slices=shape.slices,
        wrap=tuple(wrap),
    ).devices


def _gpus(shape: Shape) -> list[Any]:
    layout = f"{shape.hosts}x1x{shape.devices_per_host}"  # each machine is an NVLink domain of its own
    return topologies.get_topology_desc(platform="cuda", target_config=_described(shape.chip), topology=layout).devices


def _described(chip: Chip) -> str:
    """Returns XLA's GpuTargetConfigProto for the GPU, as text."""
    capability = chip.compute_capability
    nearest = max((known for known in _GENERATIONS if known <= capability), default=min(_GENERATIONS))
    generation = _GENERATIONS[nearest]
    major, minor = divmod(round(10 * capability), 10)
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    return f"""
        platform_name: "CUDA"
        device_description_str: "{chip.name}"
        dnn_version_info {{ major: 9 minor: 24 }}
        gpu_device_info {{
            name: "{chip.name}"
            cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
            device_memory_size: {int((chip.memory_gib or 0) * GIB)}
            memory_bandwidth: {generation.gigabytes_per_second * 10**9}
            device_interconnect_info {{ active_links: {generation.nvlinks} }}
            core_count: {generation.multiprocessors}
            threads_per_core_limit: {generation.threads}
            shared_memory_per_core: {generation.shared_memory_kib * _KIB}
            shared_memory_per_block_optin: {(generation.shared_memory_kib - 1) * _KIB}
            shared_memory_per_block: {48 * _KIB}
            l2_cache_size: {40 * _KIB**2}
            fpus_per_core: 128
            clock_rate_ghz: 1.7
            threads_per_warp: 32
            threads_per_block_limit: 1024
            thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
            block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
            registers_per_core_limit: 65536 registers_per_block_limit: 65536
            driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
            dnn_version: "9.24.0"
        }}
    """
