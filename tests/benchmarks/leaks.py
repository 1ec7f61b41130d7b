"""What each process gains in ten minutes of checkpointing continuously, with no fault to restart it."""

import time

from benchmarks.soak import LONG_LIFE, SAMPLE_SECONDS, Ledger, early_and_late
from support.command import Background, events

SECONDS = 600
JOB = (
    "topology.count=1 topology.syncer_shards=2 train.steps=1000000 train.min_step_seconds=0.02 train.batch_size=4 "
    "checkpoint.every_seconds=0.1 wandb.mode=offline"
).split()


def measure(scratch):
    with Background.train(scratch / "run", *JOB) as run:
        ledger, times = Ledger(run), []
        run.until("checkpoint")
        for _ in range(SECONDS // SAMPLE_SECONDS):
            time.sleep(SAMPLE_SECONDS)
            assert run.process.poll() is None, run.output
            ledger.sample()
            times.append(time.time())
    saved = events(run.directory, "checkpoint")
    counts = [{"checkpoint": sum(event["time"] <= moment for event in saved)} for moment in times]
    first, last = early_and_late(counts, "checkpoint")
    yield f"from checkpoint {first:.0f} to {last:.0f}"
    for (_, title), samples in ledger.incarnations.items():
        if len(samples) >= LONG_LIFE:
            early, late = early_and_late(samples, "MB")
            yield f"{title[:40]}: {early:.1f} to {late:.1f} MB, {1e3 * (late - early) / (last - first):.1f} kB for each"
