"""gemma3_270m on two islands: a whole cycle, a kill and a rejoin, with checkpoints. Needs about 18 GB of memory."""

import json
import os
import signal
import statistics

from benchmarks.watching import Watch
from support.command import Background, diloco, events, summary

JOB = (
    "model=gemma3_270m",
    "data.tokenizer=bytes",
    "topology.count=2",
    "train.batch_size=1",
    "train.seq_len=32",
    "train.steps=1000",
    "optimizer.lr=1e-3",
    "eval.count=1",
    "checkpoint.every_seconds=60",
    "checkpoint.keep=1",
    "wandb.mode=disabled",
)


def measure(scratch):
    with Background.train(scratch / "run", *JOB) as run, Watch(run) as watch:
        for round in range(24):
            run.until("round", round=round)
        syncer, islands = run.pid("syncer"), [run.pid("island-0"), run.pid("island-1")]
        run.until("checkpoint")
        os.kill(islands[1], signal.SIGKILL)
        run.until("island_restored")
        recovery = run.until("recovery", lost="island-1")
        islands.append(run.pid("island-1"))
        diloco("stop", run.directory)
        run.wait()
    result, steps, rounds = summary(run.directory), events(run.directory, "step"), events(run.directory, "round")
    parameters, peak = result["parameters"], watch.peaks[syncer]
    yield f"{result['state']} after {len(steps)} steps and {len(rounds)} rounds"
    yield f"loss {steps[0]['loss']:.1f} to {statistics.fmean(step['loss'] for step in steps[-10:]):.1f}"
    yield f"median step {statistics.median(step['seconds'] for step in steps):.1f} s"
    yield f"median merge {statistics.median(round['merge_seconds'] for round in rounds):.2f} s"
    yield f"rejoined in {recovery['seconds']:.0f} s; exits: {len(events(run.directory, 'process_exited'))}"
    yield f"syncer: {peak / 1e9:.2f} GB, {peak / (14 * parameters + 1e9):.0%} of 14 bytes per parameter plus 1 GB"
    plan = json.loads(diloco("plan", *JOB, "--json").stdout)
    planned, island = plan["pools"][0], max(watch.peaks[pid] for pid in islands)
    beside = sum(planned["memory"][kind] for kind in ("activations", "runtime"))
    yield f"the plan for the syncer: {plan['syncer_bytes'] / 1e9:.2f} GB ({plan['syncer_bytes'] / peak - 1:+.0%})"
    yield f"an island: {island / 1e9:.2f} GB, or {(island - beside) / parameters:.1f} bytes per parameter"
    yield f"  beside the plan's {beside / 1e9:.2f} GB of activations and runtime"
    yield f"its plan: {planned['bytes_per_device'] / 1e9:.2f} GB ({planned['bytes_per_device'] / island - 1:+.0%})"
    yield f"all together: {watch.peak / 1e9:.1f} GB"
