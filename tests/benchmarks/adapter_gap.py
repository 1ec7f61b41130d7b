"""The held-out loss of `+experiment=chat_lora` on two islands, against one island with the same global batch."""

import statistics

from benchmarks.definitions import saved_definitions
from benchmarks.losses import SEEDS, VIRTUAL, summaries
from benchmarks.peers import INSTRUCT, pretrained

ONE_ISLAND = "topology.count=1", "train.batch_size=2", "method.period=1"  # which is plain training


def measure(scratch):
    data, _ = saved_definitions(scratch)
    job = "+experiment=chat_lora", f"init.source={pretrained(INSTRUCT)}", *data, "train.epochs=1", VIRTUAL
    runs = summaries(scratch, [(*job, *side, f"seed={seed}") for seed in SEEDS for side in ((), ONE_ISLAND)])
    gaps = []
    for seed in SEEDS:
        two = next(runs)["eval_loss"]
        one = next(runs)["eval_loss"]
        gaps.append(two / one - 1)
        yield f"seed {seed}: {two:.4f} on two islands, and {one:.4f} on one: {gaps[-1]:+.2%}"
    yield f"the mean gap is {statistics.mean(gaps):+.2%}"
