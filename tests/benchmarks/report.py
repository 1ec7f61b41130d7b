"""`diloco report` on a made-up run of a million step events, of eight islands that wait after every step."""

import time

from support.command import diloco
from support.made_up import MadeUpRun

REST_OF_A_STEP = {
    **dict.fromkeys(("exchange_seconds", "data_seconds", "compute_seconds", "stalled_seconds"), 0.0123456789012345),
    "memory_bytes": 2**30,
    "blocks": [1000, 1001],
}


def measure(scratch):
    run = MadeUpRun(scratch / "run", "topology.count=8")
    run.train(125_000, busy=0.8)
    for step in (event for event in run.recorded if event["event"] == "step"):
        step |= REST_OF_A_STEP
    run.save("finished")
    began = time.monotonic()
    assert diloco("report", run.path).returncode == 0
    yield f"{time.monotonic() - began:.1f} s, {run.path.entries()['report.html'] / 1e6:.1f} MB"
