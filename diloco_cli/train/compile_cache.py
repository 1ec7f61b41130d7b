"""Compiles an island's programs, or loads them as an earlier process on this machine compiled them.

JAX's own cache is keyed by a program's text, and tracing that doubles the time to a restarted island's first step.
This one is keyed by all that goes into the text, so it serves only the shipped models, whose source is known. It is
for CPUs of one host. `jax.export` would spare the tracing too, but needs the same key and still compiles through
JAX's cache.
"""

import contextlib
import functools
import hashlib
import importlib
import os
import pickle
import platform
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh
from jax.stages import Compiled, Lowered

from diloco_cli.errors import StorageError
from diloco_cli.spec.faults import corrupts_steps
from diloco_cli.spec.keys import Fact
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import Shape
from diloco_cli.store.files.location import absolute, is_url
from diloco_cli.store.paths import location_of

Lower = Callable[[], Iterable[tuple[str, Lowered]]]  # traces a set of programs, and yields each with its name
Compiler = Callable[[str, Lower], dict[str, Compiled]]  # takes a name for the set of programs
# These plug-ins are no part of an island's programs. Any other rules the cache out, since its source is not known.
_NOT_IN_PROGRAMS = {"outer", "method.merge", "optimizer.schedule"}
_LIBRARIES = "jax", "jaxlib", "flax", "optax", "numpy"
_NEVER_TRACED = "cli", "launch", "report"  # no island computes with these
_THREADS = 2  # the first program takes as long as all the others


def compile_afresh(_name: str, lower: Lower) -> dict[str, Compiled]:
    """Compiles a set of programs, each on another thread while the next is being traced."""
    with ThreadPoolExecutor(_THREADS, "compile") as threads:
        compiling = {name: threads.submit(lowered.compile) for name, lowered in lower()}
    return {name: future.result() for name, future in compiling.items()}


def compiler(spec: RunSpec, shape: Shape, mesh: Mesh) -> Compiler:
    """Returns a compiler that uses this cache if it applies to the island, and `compile_afresh` if not.

    Entries are pickles, and like JAX's own are run as code. So they are kept on a disk, never in a bucket.
    """
    cache = spec.compile_cache
    if not cache or is_url(cache) or not _is_cacheable(spec, shape):
        return compile_afresh
    folder = location_of(absolute(cache)) / "programs"
    key = _key(spec, shape)
    devices = list(mesh.devices.flat)

    def compile_or_load(name: str, lower: Lower) -> dict[str, Compiled]:
        file = folder / f"{name}-{key}"
        try:
            content = file.read()
            if content:
                return _deserialized(content, devices)
        except Exception as error:  # unpickling can raise anything
            print(f"{file} cannot be loaded, and is compiled again: {error}", file=sys.stderr)
        with _without_jaxs_cache():
            programs = compile_afresh(name, lower)
        with contextlib.suppress(StorageError, NotImplementedError):
            file.write(_serialized(programs))
        return programs

    return compile_or_load


def _is_cacheable(spec: RunSpec, shape: Shape) -> bool:
    package = __name__.partition(".")[0]
    is_one_cpu_host = shape.chip.platform == "cpu" and shape.hosts == 1
    is_source_known = spec.model.target.startswith(f"{package}.") and spec.plugins.keys() <= _NOT_IN_PROGRAMS
    return is_one_cpu_host and is_source_known


def _serialized(programs: dict[str, Compiled]) -> bytes:
    return pickle.dumps({name: serialize_executable.serialize(program) for name, program in programs.items()})


def _deserialized(content: bytes, devices: list[Any]) -> dict[str, Compiled]:
    load = functools.partial(serialize_executable.deserialize_and_load, execution_devices=devices)
    with ThreadPoolExecutor(_THREADS, "load") as threads:
        loading = {name: threads.submit(load, *saved) for name, saved in pickle.loads(content).items()}
    return {name: future.result() for name, future in loading.items()}


def once(compile_set: Compiler) -> Compiler:
    """Wraps a compiler so that it compiles each set only once, for islands in one process to share their programs."""
    compiled: dict[str, dict[str, Compiled]] = {}

    def compile_once(name: str, lower: Lower) -> dict[str, Compiled]:
        if name not in compiled:
            compiled[name] = compile_set(name, lower)
        return compiled[name]

    return compile_once


@contextlib.contextmanager
def _without_jaxs_cache() -> Iterator[None]:
    """Turns JAX's own cache off. A program that was loaded from there loses its kernels when it is saved again."""
    was_enabled = jax.config.values["jax_enable_compilation_cache"]
    try:
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", was_enabled)
        compilation_cache.reset_cache()


def _key(spec: RunSpec, shape: Shape) -> str:
    """Returns a digest of all that the programs depend on: settings, libraries, the machine and our source."""
    settings = spec.flattened(Fact.NOT_COMPILED)
    versions = [sys.version, *(importlib.import_module(name).__version__ for name in _LIBRARIES)]
    machine = platform.node(), jax.device_count()
    options = {name: value for name, value in jax.config.values.items() if "cache" not in name}
    flags = os.environ.get("XLA_FLAGS")
    inputs = settings, corrupts_steps(spec.chaos), shape, versions, machine, options, flags, _SOURCE_DIGEST
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]


def _source_digest() -> str:
    """Returns a digest of all of our source that a program could be traced through, which includes the models."""
    package = Path(__file__).parents[1]
    models = Path(str(resources.files(f"{package.name}.models")))
    files = [path for path in package.rglob("*.py") if path.relative_to(package).parts[0] not in _NEVER_TRACED]
    digest = hashlib.sha256()
    for path in sorted({*files, *models.rglob("*.py")}):
        digest.update(path.read_bytes())
    return digest.hexdigest()


# It is taken on import. Later on, the files may have been edited or upgraded since this process loaded them.
_SOURCE_DIGEST = _source_digest()
