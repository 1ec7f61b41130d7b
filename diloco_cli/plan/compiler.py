"""Compiles one island's programs for devices that need not exist. A process of its own: see `compile_process`."""

import pickle
import re
import sys
import time
from typing import Any

import jax
import msgspec
from jax.experimental import topologies
from jax.stages import Lowered

from diloco_cli.algorithm.fragments import Layout
from diloco_cli.algorithm.payloads import Payloads
from diloco_cli.island.fragment_ops import FragmentPrograms
from diloco_cli.plan.compile_process import CompileResult, Program
from diloco_cli.spec import attention_kernels
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import Shape
from diloco_cli.train.sharding import build_mesh
from diloco_cli.train.step import StepPrograms

# What libtpu calls each chip, and whether its two cores act as one device.
_TOPOLOGY_PREFIXES = {"v5p": "v5"}
_MEGACORE = ("v4", "v5p")


def compile_island(spec: RunSpec, shape: Shape, for_tpu: bool) -> CompileResult:
    mesh = build_mesh(shape, tpu_devices(shape) if for_tpu else None)
    kernel = attention_kernels.choose(spec, shape.chip) if for_tpu else "plain"
    step = StepPrograms(spec, shape, mesh, kernel)
    lowered = dict(step.lower())
    if spec.method.has_syncer:
        layout = Layout.of(step.abstract_model.weights, spec.method.fragments)
        programs_of_fragments = FragmentPrograms(layout, Payloads.of(spec, layout), mesh, step.params, shape.hosts)
        lowered.update(programs_of_fragments.lower(spec.compression.error_feedback))
    programs = {}
    for name, program in lowered.items():
        try:
            programs[name] = _compile(program)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return CompileResult(kernel, programs, out_of_memory=f"{name}: {_first_sentences(str(error))}")
    return CompileResult(kernel, programs)


def tpu_devices(shape: Shape) -> list[Any]:
    chip, sides = shape.chip, [int(side) for side in shape.slice.torus_shape.split("x")]
    # Only whole cubes, and the longest sides of a flat pod, close into rings.
    wrap = [shape.slice.chips >= 64] * 3 if chip.torus == 3 else [*(side == 16 for side in sides), False]
    return topologies.get_topology_desc(
        f"{_TOPOLOGY_PREFIXES.get(chip.name, chip.name)}:{shape.slice.torus_shape}",
        platform="tpu",
        chip_config_name="megacore" if chip.name in _MEGACORE else "default",
        chips_per_host_bounds=(2, 2, 1) if shape.slice.chips > 1 else (1, 1, 1),
        num_slices=shape.slices,
        wrap=tuple(wrap),
    ).devices


def _compile(lowered: Lowered) -> Program:
    began = time.monotonic()
    memory = lowered.compile().memory_analysis()
    assert memory is not None
    fresh = memory.output_size_in_bytes - memory.alias_size_in_bytes + memory.temp_size_in_bytes
    return Program(time.monotonic() - began, memory.argument_size_in_bytes, fresh)


def _first_sentences(message: str) -> str:
    return re.sub(r"^.*RESOURCE_EXHAUSTED:\s*", "", message.splitlines()[0]).rstrip(". ")


if __name__ == "__main__":
    sys.stdout.buffer.write(msgspec.json.encode(compile_island(*pickle.load(sys.stdin.buffer))))
