"""Where parts are tokenized: in this process, in one process for each core, or on a Ray cluster."""

import contextlib
import functools
import logging
import os
import pickle
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from diloco_cli.data.manifest import UNFINISHED
from diloco_cli.data.preparation.parts import Part
from diloco_cli.data.preparation.tokenizing import PartRecord, PartTokenizer
from diloco_cli.errors import DilocoError, InputError
from diloco_cli.machine import usable_cores
from diloco_cli.store.paths import location_of

Report = Callable[[int, int], None]  # it takes the characters and the tokens so far of the part that is awaited
Records = Generator[PartRecord, None, None]  # of each part, in the order of the parts
Workers = Callable[[PartTokenizer, Sequence[Part], Report], Records]

_BYTES_WORTH_A_PROCESS = 2**24
_IDLE_SECONDS = 20  # after which a process exits, as it has to if this one was killed
_RAY_RETRIES = 10  # of a part whose worker or node was lost


def on_this_machine(tokenizer: PartTokenizer, parts: Sequence[Part], report: Report) -> Records:
    """Uses all cores. The tokenizer's own threads are enough for a little text, but reading it takes one core."""
    cores = usable_cores()
    processes = min(cores, len(parts), sum(part.size for part in parts) // _BYTES_WORTH_A_PROCESS)
    if processes < 2:
        yield from (tokenizer.tokenize(part, report) for part in parts)
        return

    import loky

    work = functools.partial(_work, pickle.dumps(tokenizer), cores // processes)
    pool = loky.ProcessPoolExecutor(processes, timeout=_IDLE_SECONDS)
    try:
        yield from map(_raised, pool.map(work, parts))
    except loky.BrokenProcessPool:
        raise DilocoError(
            "A process that was tokenizing was killed, most likely for lack of memory. The finished parts are kept, "
            "and the same command goes on with the others."
        ) from None
    finally:
        pool.shutdown(kill_workers=True)


@contextlib.contextmanager
def on_ray(address: str) -> Iterator[Workers]:
    """Connects to a Ray cluster, and gives workers that take one of its CPUs for each part."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"  # under `uv run`, Ray would upload the working directory
    try:
        import ray
    except ImportError:
        raise InputError("--ray needs diloco's `ray` extra (in a clone: pip install '.[ray]').") from None

    def workers(tokenizer: PartTokenizer, parts: Sequence[Part], _: Report) -> Records:
        task: Any = ray.remote(num_cpus=1, max_retries=_RAY_RETRIES)(_work)
        pickled = ray.put(pickle.dumps(tokenizer))
        results = [task.remote(pickled, 1, part) for part in parts]
        try:
            yield from (_raised(ray.get(result)) for result in results)
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise DilocoError(
                f"A part failed on the Ray cluster: {cause} Every node needs this version of diloco. The finished "
                "parts are kept, and the same command goes on with the others."
            ) from None

    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError, ImportError) as error:
        raise InputError(f"--ray {address} is no Ray cluster that this machine can join: {error}") from None
    try:
        yield workers
    finally:
        ray.shutdown()


def _work(pickled_tokenizer: bytes, threads: int, part: Part) -> PartRecord | DilocoError:
    """Tokenizes a part in a worker's process. An error is returned, since a pool would wrap it in its own."""
    os.environ["RAYON_NUM_THREADS"] = str(threads)
    os.environ["TOKENIZERS_PARALLELISM"] = str(threads > 1).lower()
    try:
        tokenizer = _unpickled(pickled_tokenizer)
        if (location_of(tokenizer.folder) / UNFINISHED).read() is None:
            raise InputError(f"A worker does not see {tokenizer.folder}. Use a bucket, or a disk that all nodes share.")
        return tokenizer.tokenize(part)
    except InputError as error:
        return error
    except DilocoError as error:
        return DilocoError(str(error))  # its subclasses cannot be unpickled


@functools.lru_cache(maxsize=1)
def _unpickled(pickled_tokenizer: bytes) -> PartTokenizer:
    return pickle.loads(pickled_tokenizer)


def _raised(result: PartRecord | DilocoError) -> PartRecord:
    if isinstance(result, DilocoError):
        raise result
    return result
