"""`tiny_moe` against its dense twin at 1.2M tokens: each merge, data-parallel, and a storm on real processes."""

import statistics

import numpy as np

from benchmarks.losses import DATA_PARALLEL, SEEDS, VIRTUAL, summaries
from support.command import events, train

EXPERTS = ("model=tiny_moe",)
DENSE = ("model=tiny_llama",)
JOBS = {
    "dense, data-parallel": (*DENSE, *DATA_PARALLEL, "train.batch_size=32"),
    "dense": (*DENSE, VIRTUAL),
    "experts, data-parallel": (*EXPERTS, *DATA_PARALLEL, "train.batch_size=32"),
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
