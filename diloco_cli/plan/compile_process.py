"""Compiles each pool's programs at full size, without the hardware and without allocating the model."""

import importlib.util
import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from diloco_cli.errors import DilocoError, InputError
from diloco_cli.plan.memory import DeviceMemory
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import Shape


class Program(msgspec.Struct, frozen=True):
    """Bytes are those of one device."""

    seconds: float
    argument_bytes: int
    working_bytes: int  # temporaries, and results that do not take an argument's place


class CompileResult(msgspec.Struct, frozen=True):
    kernel: str
    programs: dict[str, Program]
    out_of_memory: str | None = None  # the compiler's own words


# libtpu would otherwise ask a cloud's metadata server for these, log to /tmp, and refuse to load twice.
_WITHOUT_A_TPU = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_ID": "0",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


class Footprint(NamedTuple):
    """One device's memory, in bytes, by the compiler's figures."""

    step: int
    total: int


def check_compiler(spec: RunSpec) -> None:
    if spec.dry_run == "tpu" and importlib.util.find_spec("libtpu") is None:
        raise InputError(
            "dry_run=tpu needs the TPU compiler. Install the `tpu` extra (in a clone: pip install '.[tpu]', or "
            "uv pip install --no-config '.[tpu]'), or use dry_run=true."
        )


def compile_shape(spec: RunSpec, shape: Shape, for_tpu: bool, environment: Mapping[str, str]) -> CompileResult:
    """In a process of its own, since the count of JAX's devices is fixed for the life of one."""
    target = _WITHOUT_A_TPU | {"TPU_ACCELERATOR_TYPE": str(shape.slice)} if for_tpu else {}
    result = subprocess.run(
        [sys.executable, "-P", "-m", "diloco_cli.plan.compiler"],
        input=pickle.dumps((spec, shape, for_tpu)),
        capture_output=True,
        env={**os.environ, **environment, **target},
    )
    if result.returncode:
        last_words = "\n".join(result.stderr.decode(errors="replace").strip().splitlines()[-20:])
        raise DilocoError(f"The compile for {shape.slice} ended with code {result.returncode}:\n{last_words}")
    return msgspec.json.decode(result.stdout.splitlines()[-1], type=CompileResult)


def footprint(outcome: CompileResult, estimate: DeviceMemory) -> Footprint:
    """One program runs at a time. The anchors and a checkpoint's copy, whose sizes are exact, lie beside it."""
    step = outcome.programs["step"]
    working = [
        program.working_bytes
        for name, program in outcome.programs.items()
        if name not in ("initialize", "fresh_state", "copy_params", "copy_state")  # whose results are counted
    ]
    evaluating = estimate.anchors + outcome.programs["losses"].working_bytes
    total = step.argument_bytes + max(*working, evaluating) + estimate.beside_programs
    return Footprint(step.argument_bytes + step.working_bytes, total)
