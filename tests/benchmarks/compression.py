"""What int4 costs in held-out loss under method=streaming, over three seeds."""

import statistics

from support.command import train

BATCH = "train.batch_size=4", "train.seq_len=128"
JOBS = {
    "tiny": BATCH,
    "small": (*BATCH, "model=small", "topology.count=2", "train.tokens=3e5", "optimizer.lr=2e-3"),
}


def measure(scratch):
    for job, overrides in JOBS.items():
        means = {}
        for codec in ("none", "int4"):
            settings = *overrides, "method=streaming", f"compression={codec}", "eval.count=1", "wandb.mode=disabled"
            losses = [train(scratch / f"{job}-{codec}-{s}", *settings, f"seed={s}")["eval_loss"] for s in range(3)]
            means[codec] = statistics.mean(losses)
            yield f"{job}, {codec}: {' '.join(f'{loss:.4f}' for loss in losses)}; mean {means[codec]:.4f}"
        yield f"{job}: int4 costs {means['int4'] / means['none'] - 1:+.2%}"
