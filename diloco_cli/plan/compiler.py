"""Compiles one island's programs for devices that need not exist. `compile_process` runs it as a process."""

import pickle
import re
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
import msgspec
from jax.sharding import Mesh
from jax.stages import Lowered

from diloco_cli import private_apis
from diloco_cli.algorithm.fragments import Layout
from diloco_cli.algorithm.payloads import Payloads
from diloco_cli.island.fragment_ops import FragmentPrograms
from diloco_cli.plan.absent_chips import absent_devices
from diloco_cli.plan.compile_process import CompileResult, Program
from diloco_cli.plan.hlo import read_schedule
from diloco_cli.spec.kernels import attention_kernels
from diloco_cli.spec.kernels.attention_kernels import Kernel
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import Shape
from diloco_cli.train.kernels.choice import cudnn_refusal
from diloco_cli.train.sharding import build_mesh
from diloco_cli.train.step import StepPrograms

Options = dict[str, Any]

_ASKING_CUDNN: Options = {"xla_gpu_cudnn_deviceless_compilation_mode": "CUDNN_DEVICELESS_COMPILATION_AUTO"}
_WITHOUT_CUDNN: Options = {"xla_gpu_mock_custom_calls": True}


def compile_island(spec: RunSpec, shape: Shape, for_its_chips: bool) -> CompileResult:
    """Compiles for the island's own chips, or else for this process's CPU devices."""
    mesh = build_mesh(shape, absent_devices(shape) if for_its_chips else None)
    kernel = attention_kernels.choose(spec, shape) if for_its_chips else "plain"
    options = _options_for_cudnn(shape, mesh) if kernel == "cudnn" else {}
    outcome = CompileResult(kernel, programs={}, has_asked_cudnn=options == _ASKING_CUDNN)
    for name, lowered in _lower(spec, shape, mesh, kernel):
        began = time.monotonic()
        try:
            compiled = lowered.compile(options)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return msgspec.structs.replace(outcome, out_of_memory=f"{name}: {_first_sentences(str(error))}")
        outcome.programs[name] = _program(compiled.memory_analysis(), time.monotonic() - began)
        if name == "step" and mesh.devices.flat[0].platform == "gpu":
            outcome = msgspec.structs.replace(outcome, schedule=read_schedule(compiled.as_text() or ""))
    return outcome


def _lower(spec: RunSpec, shape: Shape, mesh: Mesh, kernel: Kernel) -> Iterator[tuple[str, Lowered]]:
    step = StepPrograms(spec, shape, mesh, kernel)
    yield from step.lower()
    if spec.method.has_syncer:
        layout = Layout.of(step.abstract_model.weights, spec.method.fragments)
        fragment_programs = FragmentPrograms(layout, Payloads.of(spec, layout), mesh, step.params, shape.hosts)
        yield from fragment_programs.lower(spec.compression.error_feedback)


def _options_for_cudnn(shape: Shape, mesh: Mesh) -> Options:
    """Returns the compiler's options for cuDNN's attention on an absent GPU, and sets JAX up to trace it.

    cuDNN plans for an absent GPU only with some versions of it and of JAX, and only if a driver is installed. An
    attention that every GPU takes shows whether it does here. If not, XLA compiles all but cuDNN's own kernels.
    """
    private_apis.assume_gpu(shape.chip.compute_capability)
    if cudnn_refusal(mesh.devices.flat[0], length=128, head_size=64, window=None, **_ASKING_CUDNN) is None:
        return _ASKING_CUDNN
    private_apis.leave_cudnn_out()
    jax.clear_caches()
    return _WITHOUT_CUDNN


def _program(memory: Any, seconds: float) -> Program:
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Program(seconds, memory.argument_size_in_bytes, results + memory.temp_size_in_bytes)


def _first_sentences(message: str) -> str:
    """Returns the first line of the compiler's out-of-memory error, without its prefix."""
    return re.sub(r"^.*RESOURCE_EXHAUSTED:\s*", "", message.splitlines()[0]).rstrip(". ")


if __name__ == "__main__":
    result = compile_island(*pickle.load(sys.stdin.buffer))
    sys.stdout.buffer.write(msgspec.json.encode(result))
