"""Held-out loss of `tiny` at 1.2M tokens over three seeds. Each side has the best settings that a search found."""

import statistics
from concurrent.futures import ThreadPoolExecutor

from benchmarks.figures import spread
from support.command import train

SEEDS = 1, 2, 3  # the search used none of them
COMMON = "optimizer=muon", "eval.count=1", "wandb.mode=disabled", "checkpoint.every_seconds=9999"
ISLAND = "train.batch_size=2", "optimizer.lr=0.016", "optimizer.momentum=0.85"
# One process takes the whole batch: averaging the gradients of four parts of it gives the same step, only slower.
ALONE = "method=data_parallel", "topology.count=1"
BASELINES = {
    "data-parallel": (
        *ALONE,
        "train.batch_size=8",
        "optimizer.lr=0.022",
        "optimizer.momentum=0.85",
        "optimizer.b1=0.7",
    ),
    "one island alone, for as many steps": (*ALONE, *ISLAND, "train.tokens=3e5"),
}


def measure(scratch):
    def losses(name, overrides, at_once):
        with ThreadPoolExecutor(at_once) as threads:
            runs = threads.map(
                lambda seed: train(scratch / f"{name}-{seed}", *COMMON, *overrides, f"seed={seed}"), SEEDS
            )
            return [run["eval_loss"] for run in runs]

    ours = losses("decoupled", ISLAND, at_once=1)
    yield f"4 islands, decoupled with int4: {spread(ours, '.4f')}"
    for number, (name, overrides) in enumerate(BASELINES.items()):
        theirs = losses(number, overrides, at_once=len(SEEDS))
        gap = statistics.mean(ours) / statistics.mean(theirs) - 1
        yield f"{name}: {spread(theirs, '.4f')}; the mean of 4 islands is {gap:+.1%} from it"
