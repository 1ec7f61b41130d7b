"""Real paced runs under chaos=storm, against the simulator given their step and restart times; and their replays."""

import json
import statistics

from support.command import diloco, events, summary, train

JOB = "chaos=storm", "train.steps=450", "train.batch_size=4", "eval.count=1", "wandb.mode=disabled"


def measure(scratch):
    train(scratch / "warm-up", "train.steps=5", "train.batch_size=4", "eval.count=1", "eval.tokens=64")
    for seed in (1, 2):
        real = train(path := scratch / str(seed), *JOB, "train.min_step_seconds=0.2", f"seed={seed}")
        step = statistics.median(each["seconds"] for each in events(path, "step"))
        restarts = [each["phases"]["schedule"] + each["phases"]["start"] for each in events(path, "recovery")]
        restart = statistics.median([each for each in restarts if each > 1] or [4])
        times = f"simulate.step_seconds={step}", f"simulate.restart_seconds={restart}", "simulate.latency_seconds=0.001"
        predicted = json.loads(diloco("simulate", *JOB, *times, f"seed={seed}", "--json").stdout)["goodput"]
        faults = ", ".join(f"{fault['kind']} {fault['target']}" for fault in events(path, "chaos"))
        yield f"seed {seed}: {real['goodput']:.1%} real, {predicted:.1%} predicted"
        yield f"  step {step:.3f} s, restart {restart:.1f} s; {faults}"
        diloco("replay", path)
        is_same = summary(path / "replay")["model_hash"] == real["model_hash"]
        yield f"  the replay has {'the same' if is_same else 'ANOTHER'} model_hash"
