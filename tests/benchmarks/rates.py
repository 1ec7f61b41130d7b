"""`optimizer.lr=auto` against a sweep, at 4 and 16 times the parameters of the model that it was tuned on.

That model had a width of 48, two layers and 73,000 parameters, and twice the batch.
"""

import itertools
import statistics

from benchmarks.losses import DATA_PARALLEL, SEEDS, sized, summaries
from support.specs import make_spec

JOB = *DATA_PARALLEL, "train.batch_size=16", "train.steps=450"
MODELS = (*sized(width=84, heads=2), "model.layers=3"), (*sized(width=168, heads=4), "model.layers=3")
FACTORS = 0.5, 1, 2


def measure(scratch):
    for number, model in enumerate(MODELS):
        auto = make_spec(*JOB, *model).optimizer
        rates = [factor * auto.lr for factor in FACTORS]
        job = *JOB, *model
        jobs = [(*job, f"optimizer.lr={rate}", f"seed={seed}") for rate, seed in itertools.product(rates, SEEDS)]
        (scratch / str(number)).mkdir()
        runs = list(summaries(scratch / str(number), jobs))
        losses = iter(run["eval_loss"] for run in runs)
        means = {rate: statistics.mean(next(losses) for _ in SEEDS) for rate in rates}
        shown = ", ".join(f"{loss:.4f} at {rate:g}" for rate, loss in means.items())
        gap = means[auto.lr] / min(means.values()) - 1
        yield f"{runs[0]['parameters']:,} parameters: {shown}; auto is {auto.lr:g}, and {gap:+.2%} from the best"
