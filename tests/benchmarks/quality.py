"""Held-out loss of `tiny` at 1.2M tokens over three seeds. Each side has the best settings that a search found."""

import statistics

from benchmarks.losses import DATA_PARALLEL, TUNED_DATA_PARALLEL, TUNED_DATA_PARALLEL_LR, VIRTUAL, summaries
from benchmarks.plots import draw_bars

SEEDS = 1, 2, 3  # the search used none of them
MUON = "optimizer=muon", "optimizer.momentum=0.9", "optimizer.weight_decay=0.1", "optimizer.warmup_share=0.1"
PAIRS = {
    "default": ((VIRTUAL,), (*TUNED_DATA_PARALLEL, f"optimizer.lr={TUNED_DATA_PARALLEL_LR}")),
    "best_loss": ((VIRTUAL, "+experiment=best_loss"), (*DATA_PARALLEL, *MUON, "optimizer.lr=0.014")),
}


def measure(scratch):
    runs = summaries(scratch, [(*job, f"seed={seed}") for pair in PAIRS.values() for job in pair for seed in SEEDS])
    panels = {}
    for name in PAIRS:
        means, bars = [], {}
        panels[f"Held-out loss of the tiny model, with the {name} recipe"] = ".3f", bars
        for side in "diloco, 4 islands", "data-parallel":
            results = [next(runs) for _ in SEEDS]
            bars[side] = [each["eval_loss"] for each in results]
            means.append(statistics.mean(each["eval_loss"] for each in results))
            losses = ", ".join(f"{each['eval_loss']:.4f}" for each in results)
            up, down = (results[0][key] / 1e6 for key in ("bytes_up", "bytes_down"))
            yield f"{name}, {side}: {losses}; {up:.2f} MB up and {down:.2f} MB down"
        yield f"{name}: the islands' mean is {means[0] / means[1] - 1:+.1%} from data-parallel's"
    draw_bars("quality", panels)
