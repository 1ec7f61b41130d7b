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
from pathlib import Path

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

Lower = Callable[[], Iterable[tuple[str, Lowered]]]
Compiler = Callable[[str, Lower], dict[str, Compiled]]  # takes a name for the set of programs
_NOT_IN_PROGRAMS = {"outer", "method.merge", "optimizer.schedule"}  # of the plug-ins, whose source is not known
_LIBRARIES = "jax", "jaxlib", "flax", "optax", "numpy"
_THREADS = 2  # the first program takes as long as all the others


def compile_afresh(_name: str, lower: Lower) -> dict[str, Compiled]:
    """While the next is being traced."""
    with ThreadPoolExecutor(_THREADS, "compile") as threads:
        compiling = {name: threads.submit(lowered.compile) for name, lowered in lower()}
    return {name: each.result() for name, each in compiling.items()}


def compiler(spec: RunSpec, shape: Shape, mesh: Mesh) -> Compiler:
    """Entries are pickles, and like JAX's own are run as code. So they are kept on a disk, never in a bucket."""
    cache = spec.compile_cache
    package = __name__.partition(".")[0]
    applies = shape.chip.platform == "cpu" and shape.hosts == 1 and spec.model.target.startswith(f"{package}.")
    if not (cache and applies) or is_url(cache) or spec.plugins.keys() - _NOT_IN_PROGRAMS:
        return compile_afresh
    folder = location_of(absolute(cache)) / "programs"
    key = _key(spec, shape)
    devices = list(mesh.devices.flat)

    def compile_or_load(name: str, lower: Lower) -> dict[str, Compiled]:
        file = folder / f"{name}-{key}"
        try:
            content = file.read()
            if content:
                load = functools.partial(serialize_executable.deserialize_and_load, execution_devices=devices)
                with ThreadPoolExecutor(_THREADS, "load") as threads:
                    loading = {each: threads.submit(load, *saved) for each, saved in pickle.loads(content).items()}
                return {each: loaded.result() for each, loaded in loading.items()}
        except Exception as error:  # unpickling can raise anything
            print(f"{file} cannot be loaded, and is compiled again: {error}", file=sys.stderr)
        with _without_jaxs_cache():
            programs = compile_afresh(name, lower)
        with contextlib.suppress(StorageError, NotImplementedError):
            file.write(pickle.dumps({each: serialize_executable.serialize(one) for each, one in programs.items()}))
        return programs

    return compile_or_load


def once(compile_set: Compiler) -> Compiler:
    """For islands in one process, which can share their programs."""
    done: dict[str, dict[str, Compiled]] = {}
    return lambda name, lower: done.get(name) or done.setdefault(name, compile_set(name, lower))


@contextlib.contextmanager
def _without_jaxs_cache() -> Iterator[None]:
    """A program that was loaded from there loses its kernels when it is saved again."""
    was_enabled = jax.config.values["jax_enable_compilation_cache"]
    try:
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", was_enabled)
        compilation_cache.reset_cache()


def _key(spec: RunSpec, shape: Shape) -> str:
    settings = spec.flattened(Fact.NOT_COMPILED)
    versions = [sys.version, *(importlib.import_module(name).__version__ for name in _LIBRARIES)]
    machine = platform.node(), jax.device_count()
    options = {name: value for name, value in jax.config.values.items() if "cache" not in name}
    flags = os.environ.get("XLA_FLAGS")
    digest = hashlib.sha256(
        repr((settings, corrupts_steps(spec.chaos), shape, versions, machine, options, flags)).encode()
    )
    package = Path(__file__).parents[1]
    model = Path(str(sys.modules[spec.model.architecture().__module__].__file__))
    for root in (package / "train", package / "island", package / "algorithm", package / "spec", model.parents[1]):
        for path in sorted(root.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:32]
