"""Runs the GPU compiler without a GPU."""

import importlib.util
import re
import subprocess
from pathlib import Path

from support.command import diloco

_RETURNING_A_HANDLE = "LibraryLoadData LibraryGetKernel KernelGetFunction LibraryGetModule ModuleGetFunction".split()
_SUCCEEDING = "LibraryUnload ModuleUnload KernelSetAttribute FuncSetAttribute".split()
_NO_DEVICE = 100  # CUDA's error code


def job_on(accelerator, model, length, batch, *more):
    """The overrides for one island."""
    pool = f"topology=one_gpu topology.pools.gpu.count=1 topology.pools.gpu.accelerator={accelerator}"
    job = f"data=synthetic model={model} train.seq_len={length} train.batch_size={batch}"
    return " ".join([pool, job, *more]).split()


def gpu_dry_run(*overrides, **environment):
    return diloco("train", *overrides, "dry_run=gpu", JAX_DISABLE_MOST_OPTIMIZATIONS="0", **environment)


def plan_errors(result):
    """By how many percent the plan is over the compiler, for each kind of island."""
    errors = re.findall(r"In all: .* \(([-+]\d+)%\)", result.stdout)
    assert errors, result.stdout + result.stderr
    return [-1 if error == "-0" else int(error) for error in errors]


def stand_in_driver(folder):
    """Builds a CUDA driver that has no device, and returns the environment that uses it.

    cuDNN loads each kernel that it has compiled before it accepts a plan. This driver only says that it has done so.
    """
    libraries = Path(importlib.util.find_spec("nvidia.cudnn").submodule_search_locations[0], "lib")
    callers = [*libraries.glob("libcudnn_graph.*"), *libraries.glob("libcudnn_engines_runtime_compiled.*")]
    names = {name.decode() for file in callers for name in re.findall(rb"(?<=\0)cu([A-Z]\w+)\0", file.read_bytes())}
    bodies = dict.fromkeys(names, f"() {{ return {_NO_DEVICE}; }}")
    bodies |= dict.fromkeys(_SUCCEEDING, "() { return 0; }")
    bodies |= dict.fromkeys(_RETURNING_A_HANDLE, "(void **handle) { *handle = handle; return 0; }")
    source = "\n".join(f"int cu{name}{body}" for name, body in bodies.items())
    compiler = "cc", "-shared", "-fPIC", "-x", "c", "-o", folder / "libcuda.so.1", "-"
    subprocess.run(compiler, input=source, text=True, check=True)
    return {"LD_LIBRARY_PATH": str(folder)}
