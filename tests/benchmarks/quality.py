"""The gap in held-out loss to data-parallel training, by the model's size, the budget and the number of islands.

Both sides have the default recipe and the same global batch. The recipe was tuned on another width, on other budgets
and on other seeds.
"""

import itertools
import statistics

from benchmarks.losses import DATA_PARALLEL, SEEDS, VIRTUAL, sized, summaries
from benchmarks.plots import draw_bars
from support.specs import make_spec

MODELS = {"tiny": (), "a third of it": sized(width=32, heads=2), "1.6 times it": sized(width=80, heads=2)}
GLOBAL_BATCH = 32
TOKENS_PER_PARAMETER = 20
SIDES = {
    "data-parallel": (*DATA_PARALLEL, f"train.batch_size={GLOBAL_BATCH}"),
    "diloco, 4 islands": (VIRTUAL, "topology.count=4", f"train.batch_size={GLOBAL_BATCH // 4}"),
    "diloco, 8 islands": (VIRTUAL, "topology.count=8", f"train.batch_size={GLOBAL_BATCH // 8}"),
}


def settings():
    """Yields the title and the overrides of each model at each budget. The default job comes first."""
    for model in MODELS.values():
        spec = make_spec(*model)
        parameters = sum(weight.size for weight in spec.weights())
        for tokens in spec.budget, TOKENS_PER_PARAMETER * parameters:
            yield f"{parameters:,} parameters, {tokens:,} tokens", (*model, f"train.tokens={tokens}")


def measure(scratch):
    titles, overrides = zip(*settings(), strict=True)
    # The sides of one seed come together, so that the runs on different cores do not compile the same programs.
    jobs = [(*job, *side, f"seed={seed}") for job, seed, side in itertools.product(overrides, SEEDS, SIDES.values())]
    runs = summaries(scratch, jobs)
    for title in titles:
        losses = {side: [] for side in SIDES}
        for _, side in itertools.product(SEEDS, SIDES):
            losses[side].append(next(runs)["eval_loss"])
        baseline = statistics.mean(losses["data-parallel"])
        for side, of_side in losses.items():
            shown = ", ".join(f"{loss:.4f}" for loss in of_side)
            yield f"{title}, {side}: {shown}; the mean is {statistics.mean(of_side) / baseline - 1:+.2%}"
        if title == titles[0]:
            draw_bars("quality", {"Held-out loss of the default job": (".3f", losses)})
