"""Compiles each pool's programs at full size, without the hardware and without allocating the model."""

import importlib.util
import os
import pickle
import subprocess
import sys
from collections.abc import Mapping

import msgspec

from diloco_cli.errors import DilocoError, InputError
from diloco_cli.plan import memory
from diloco_cli.plan.gpu_memory import GpuStep
from diloco_cli.plan.hlo import CompiledSchedule
from diloco_cli.spec.kernels.compiler_flags import Flags, compiler_environment, with_default_flags
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import Shape


class Program(msgspec.Struct, frozen=True):
    """The time that one program took to compile, and the memory that it takes on one device."""

    seconds: float
    argument_bytes: int
    working_bytes: int  # temporaries, and results that do not take an argument's place


class CompileResult(msgspec.Struct, frozen=True):
    """The outcome of compiling one island's programs."""

    kernel: str
    programs: dict[str, Program]
    out_of_memory: str | None = None  # the compiler's own words
    schedule: CompiledSchedule | None = None  # of a GPU's step
    has_asked_cudnn: bool = False  # if not, the programs lack its workspace


# libtpu would otherwise ask a cloud's metadata server for these, log to /tmp, and refuse to load twice.
_WITHOUT_A_TPU = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_ID": "0",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
_WITHOUT_A_GPU = {"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}
_FLAGS_WITHOUT_A_GPU: Flags = {
    "xla_gpu_enable_cub_radix_sort": False,  # only a GPU can say how much room CUB needs, so XLA's own sort stands in
    "xla_backend_optimization_level": 0,  # of the kernels' machine code, which nothing will run
}
# By the value of `dry_run`: the packages of which one has its compiler, and the extra that installs one.
_COMPILERS = {"tpu": (("libtpu",), "tpu"), "gpu": (("jax_cuda13_plugin", "jax_cuda12_plugin"), "cuda13")}
_ERROR_LINES = 20  # of a failed compile's output, that are passed on


def check_compiler(spec: RunSpec) -> None:
    """Raises InputError if a dry run asks for a chip's compiler that is not installed."""
    packages, extra = _COMPILERS.get(str(spec.dry_run), ((), None))
    if extra and not any(map(importlib.util.find_spec, packages)):
        raise InputError(
            f"dry_run={spec.dry_run} needs the {str(spec.dry_run).upper()} compiler. Install the `{extra}` extra (in a "
            f"clone: pip install '.[{extra}]', or uv pip install --no-config '.[{extra}]'), or use dry_run=true."
        )


def compiler_variables(spec: RunSpec, shape: Shape, environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the flags that the island would compile with, and what the compiler needs in place of its chips."""
    variables = compiler_environment(shape.chip, spec.train.deterministic, environment)
    if shape.chip.platform == "tpu":
        return variables | _WITHOUT_A_TPU | {"TPU_ACCELERATOR_TYPE": str(shape.slice)}
    return with_default_flags("XLA_FLAGS", _FLAGS_WITHOUT_A_GPU, variables) | _WITHOUT_A_GPU


def compile_shape(spec: RunSpec, shape: Shape, for_its_chips: bool, environment: Mapping[str, str]) -> CompileResult:
    """Compiles an island's programs in a new process, since the count of JAX's devices is fixed for the life of one."""
    environment = {**os.environ, **environment}
    if for_its_chips:
        environment |= compiler_variables(spec, shape, environment)
    result = subprocess.run(
        [sys.executable, "-P", "-m", "diloco_cli.plan.compiler"],
        input=pickle.dumps((spec, shape, for_its_chips)),
        capture_output=True,
        env=environment,
    )
    if result.returncode:
        error_lines = result.stderr.decode(errors="replace").strip().splitlines()
        last_words = "\n".join(error_lines[-_ERROR_LINES:])
        raise DilocoError(f"The compile for {shape.slice} ended with code {result.returncode}:\n{last_words}")
    return msgspec.json.decode(result.stdout.splitlines()[-1], type=CompileResult)


def footprint(spec: RunSpec, shape: Shape, outcome: CompileResult) -> int:
    """Returns the most bytes that one device holds, by the compiler's figures.

    One program runs at a time, so that is the training state and the largest of what any program adds to it.
    """
    programs = outcome.programs
    estimate = memory.estimate(spec, shape, spec.weights())
    model_bytes = programs["losses"].argument_bytes
    trained_bytes = programs["copy_params"].argument_bytes
    lacks_workspace = outcome.kernel == "cudnn" and not outcome.has_asked_cudnn
    workspace = GpuStep(spec, shape, spec.weights()).cudnn_workspace if lacks_workspace else 0

    def beside_the_state(name: str, program: Program) -> int:
        match name:
            case "step":  # the sum of earlier microbatches is among its arguments
                return program.argument_bytes - model_bytes + program.working_bytes + workspace
            case "update":  # the gradients are among its arguments
                return trained_bytes + program.working_bytes
            case "losses":  # the global model is evaluated in a copy
                copy_bytes = trained_bytes if spec.method.has_syncer else 0
                return copy_bytes + program.working_bytes
            case "initialize" | "fresh_state":  # their results are the state
                return 0
            case "read" | "write" | "copy_params" | "are_finite" | "nothing_measured":
                return program.working_bytes
            case _:  # a program of fragments
                return program.argument_bytes + program.working_bytes

    working_bytes = max(beside_the_state(name, program) for name, program in programs.items())
    return model_bytes + estimate.optimizer + estimate.anchors + working_bytes
