"""`+experiment=smollm2` on Debian's dict-gcide, with an island killed on the way, against data-parallel training."""

import json
import os
import signal

from benchmarks.peers import SMOLLM2, pretrained
from benchmarks.watching import Watch
from support.command import Background, diloco, summary, train

TEXT = "data.paths=/usr/share/dictd/gcide.dict.dz", "data.encoding=cp1252"
KILLED_AFTER_STEPS = 24
# The same gradients as data-parallel training on two islands, without their exchange.
AS_ONE_PROCESS = "method=data_parallel", "topology.count=1", "train.batch_size=4", "train.microbatches=2"


def measure(scratch):
    model, directory = pretrained(SMOLLM2), scratch / "islands"
    job = "+experiment=smollm2", f"init.source={model}", *TEXT, "wandb.mode=disabled", "eval.count=1"
    with Background.train(directory, *job) as run, Watch(run) as watch:
        for step in range(1, KILLED_AFTER_STEPS + 1):
            run.until("step", island="island-1", step=step)
        island = run.pid("island-0")
        os.kill(run.pid("island-1"), signal.SIGKILL)
        recovery = run.until("recovery", lost="island-1")
        run.process.wait()
    ours = summary(directory)
    sample = "data=text", *TEXT, "train.seq_len=256", "eval.tokens=8192", "--held-out"
    start = json.loads(diloco("eval", model, *sample, "--json").stdout)["loss"]
    yield f"{ours['state']} in {watch.seconds:.0f} s; the killed island was back after {recovery['seconds']:.0f} s"
    yield f"memory: {watch.peaks[island] / 1e9:.2f} GB for an island, and {watch.peak / 1e9:.1f} GB in all"
    yield f"held-out loss: {start:.4f} at the start, and {ours['eval_loss']:.4f} after {ours['tokens']:,} tokens"
    theirs = train(scratch / "baseline", *job, *AS_ONE_PROCESS)
    gap = ours["eval_loss"] / theirs["eval_loss"] - 1
    yield f"data-parallel: {theirs['eval_loss']:.4f} after {theirs['tokens']:,} tokens; the islands: {gap:+.2%}"
