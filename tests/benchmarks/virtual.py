"""`platform=virtual` against real processes, and its time against that of one island alone."""

import time

from support.command import train

JOB = "train.tokens=6e5", "eval.count=1", "wandb.mode=disabled"
VIRTUAL = "platform=virtual"
STORM = "chaos=storm", "chaos.every_seconds=5", "train.min_step_seconds=0.15", "seed=1"


def measure(scratch):
    for name, overrides in {"streaming": ("method=streaming",), "storm": STORM}.items():
        real, virtual = (
            train(scratch / f"{name}-{each}", *JOB, *overrides, each) for each in ("platform=local", VIRTUAL)
        )
        ours, theirs = virtual["eval_loss"], real["eval_loss"]
        losses = f"{ours:.4f} against {theirs:.4f} ({ours / theirs - 1:+.2%})"
        kept = f"{virtual['kept_share']:.1%} kept against {real['kept_share']:.1%}"
        yield f"{name}: {losses}; {kept}; the same model_hash: {virtual['model_hash'] == real['model_hash']}"

    def seconds(name, *overrides):
        """Of the whole command. The runs above have compiled for it."""
        began = time.monotonic()
        train(scratch / name, *JOB[1:], *overrides)
        return time.monotonic() - began

    alone = seconds("alone", "method=data_parallel", "topology.count=1")
    for count in 4, 16:
        taken = seconds(str(count), VIRTUAL, f"topology.count={count}")
        yield f"{count} islands: {taken:.0f} s, or {taken / alone:.2f} times the {alone:.0f} s of one island alone"
