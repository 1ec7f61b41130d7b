"""`+experiment=home_links` against int4, over three seeds, and on real processes under a storm."""

import statistics

from benchmarks.losses import VIRTUAL, summaries
from support.command import diloco, events, summary, train

SEEDS = 1, 2, 3  # the search used none of them
HOME_LINKS = "+experiment=home_links"
JOBS = {
    "sparse": (HOME_LINKS,),
    "int4 in its place": (HOME_LINKS, "compression=int4"),
    "int2 with the default method": ("compression=int2",),
}
STORM = "chaos=storm", "chaos.every_seconds=8", "seed=1", "eval.count=1", "wandb.mode=disabled"


def measure(scratch):
    runs = summaries(scratch, [(VIRTUAL, *job, f"seed={seed}") for job in JOBS.values() for seed in SEEDS])
    for name in JOBS:
        results = [next(runs) for _ in SEEDS]
        loss, up, down = (
            statistics.mean(each[key] for each in results) for key in ("eval_loss", "bytes_up", "bytes_down")
        )
        losses = ", ".join(f"{each['eval_loss']:.4f}" for each in results)
        yield f"{name}: {losses}, mean {loss:.4f}; {up / 1e6:.2f} MB up and {down / 1e6:.2f} MB down"
    result = train(run := scratch / "storm", HOME_LINKS, *STORM)
    replays = not diloco("replay", run).returncode and summary(run / "replay")["model_hash"] == result["model_hash"]
    yield (
        f"a storm of {[each['kind'] for each in events(run, 'chaos')]}: {len(events(run, 'anchor_mismatch'))} anchor "
        f"mismatches in {len(events(run, 'round'))} rounds; loss {result['eval_loss']:.4f}; it replays: {replays}"
    )
