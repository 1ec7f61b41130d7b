"""Held-out losses of runs that need no real processes, each on a core of its own."""

import os
import queue
from concurrent.futures import ThreadPoolExecutor

from support.command import Background, summary

VIRTUAL = "platform=virtual"
# One process takes the whole batch: averaging the gradients of its parts gives the same step, only slower.
DATA_PARALLEL = VIRTUAL, "method=data_parallel", "topology.count=1"
SEEDS = 11, 12, 13  # no default was tuned on them
_COMMON = "eval.count=1", "wandb.mode=disabled", "checkpoint.every_seconds=9999"


def sized(width, heads):
    """The overrides that give `tiny` another width."""
    head_size = width // heads
    sizes = {"width": width, "mlp_width": 3 * width, "heads": heads, "kv_heads": heads}
    sizes |= {"head_size": head_size, "query_scalar": head_size}
    return tuple(f"model.{key}={size}" for key, size in sizes.items())


def summaries(scratch, jobs):
    """Of each job, which is a sequence of overrides. They come in order, each as soon as it is known."""
    cores = queue.Queue()
    for core in os.sched_getaffinity(0):
        cores.put(core)

    def run(number, overrides):
        directory, core = scratch / str(number), cores.get()
        arguments = "train", f"run.dir={directory}", *_COMMON, *overrides
        with Background(directory, *arguments, prefix=("taskset", "-c", str(core))) as command:
            assert command.process.wait() == 0, command.output
        cores.put(core)
        return summary(directory)

    with ThreadPoolExecutor(cores.qsize()) as threads:
        yield from threads.map(run, range(len(jobs)), jobs)
