"""`tiny_moe` against its dense twin at 1.2M tokens: each merge, data-parallel, and a storm on real processes."""

import statistics

import numpy as np

from benchmarks.losses import TUNED_DATA_PARALLEL, VIRTUAL, summaries
from support.command import events, train

SEEDS = 1, 2, 3  # the search for the learning rates used none of them
EXPERTS, DENSE = ("model=tiny_moe", "optimizer.lr=0.004"), ("model=tiny_llama", "optimizer.lr=0.004")
JOBS = {
    "dense, data-parallel": (*DENSE, *TUNED_DATA_PARALLEL, "optimizer.lr=0.01"),
    "dense": (*DENSE, VIRTUAL),
    "experts, data-parallel": (*EXPERTS, *TUNED_DATA_PARALLEL, "optimizer.lr=0.006"),
    **{
        f"experts, mean_for={each}": (*EXPERTS, VIRTUAL, f"method.mean_for={each}")
        for each in ("[]", "[experts]", "[routers]", "[experts,routers]")
    },
}
STORM = "chaos=storm", "chaos.every_seconds=8", "seed=1", "eval.count=1", "wandb.mode=disabled"


def measure(scratch):
    runs = summaries(scratch, [(*job, f"seed={seed}") for job in JOBS.values() for seed in SEEDS])
    for name in JOBS:
        losses = [next(runs)["eval_loss"] for _ in SEEDS]
        yield f"{name}: {', '.join(f'{each:.4f}' for each in losses)}, mean {statistics.mean(losses):.4f}"
    for name, job in ("dense", DENSE), ("experts", EXPERTS):
        result = train(run := scratch / name, *job, *STORM)
        faults = [each["kind"] for each in events(run, "chaos")]
        yield f"{name} under {faults}: {result['eval_loss']:.4f} after {result['tokens']:,} tokens"
    loads = np.mean([each["expert_load"] for each in events(run, "step") if "expert_load" in each][-8:], axis=0)
    yield f"at the end, the experts have from {loads.min():.2f} to {loads.max():.2f} times an even load"
