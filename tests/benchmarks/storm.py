"""Held-out loss under chaos=storm against an undisturbed run: the default job, paced at 0.1 s, three seeds."""

import statistics

from support.command import events, train


def measure(scratch):
    losses = {"none": [], "storm": []}
    for seed in range(3):
        for chaos, results in losses.items():
            path = scratch / f"{chaos}-{seed}"
            result = train(path, "train.min_step_seconds=0.1", "eval.count=1", f"chaos={chaos}", f"seed={seed}")
            results.append(result["eval_loss"])
            faults = ", ".join(f"{fault['kind']} {fault['target']}" for fault in events(path, "chaos")) or "no faults"
            yield (
                f"seed {seed}: loss {result['eval_loss']:.4f} at {result['tokens']:,} tokens, "
                f"goodput {result['goodput']:.0%}; {faults}"
            )
    yield f"the storm costs {statistics.mean(losses['storm']) / statistics.mean(losses['none']) - 1:+.2%}"
