"""Muon against AdamW on four islands, each with its `auto` recipe: the loss at equal tokens, and at equal time."""

import statistics

from benchmarks.figures import gaps, step_times
from benchmarks.losses import SEEDS, VIRTUAL, summaries
from support.command import train
from support.specs import make_spec

ALONE = "method=data_parallel", "topology.count=1", "train.steps=400", "eval.count=1", "wandb.mode=disabled"


def step_seconds(directory, optimizer):
    """Of one island's batch in a real process, without rounds, which would cost both optimizers the same."""
    train(directory, *ALONE, f"optimizer={optimizer}")
    return statistics.median(gaps(step_times(directory).values()))


def measure(scratch):
    cost = step_seconds(scratch / "muon", "muon") / step_seconds(scratch / "adamw", "adamw")
    yield f"a step with Muon takes {cost:.2f} times as long"
    tokens = make_spec().budget
    sides = {
        "Muon": ("optimizer=muon",),
        "AdamW": ("optimizer=adamw",),
        "AdamW, in Muon's time": ("optimizer=adamw", f"train.tokens={round(cost * tokens)}"),
    }
    runs = summaries(scratch, [(VIRTUAL, *side, f"seed={seed}") for side in sides.values() for seed in SEEDS])
    for name in sides:
        yield f"{name}: {statistics.mean(next(runs)['eval_loss'] for _ in SEEDS):.4f}"
