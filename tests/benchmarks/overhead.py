"""Two islands on a core each, not paced, with int4: their step rate with syncing, against that without.

The syncer has no core of its own. It is frozen and thawed in turn, so that both rates are of the same processes in the
same minute.
"""

import contextlib
import os
import signal
import statistics
import time

from benchmarks.figures import gaps, ratios, spread, step_times, whole_rounds
from diloco_cli.launch.preparation.opening import prepare
from support.command import Background
from support.specs import make_spec

PAIRS = 4
NAMES = "island-0", "island-1"
SETTINGS = """
    topology.count=2 compression=int4 optimizer=adamw optimizer.lr=1e-3 train.steps=100000 eval.count=1
    checkpoint.every_seconds=9999 wandb.mode=disabled failure.stragglers.action=none
    failure.claim_seconds=90 failure.heartbeat_seconds=90 failure.max_unsynced_periods=100
""".split()
# With the seconds of a window.
JOBS = {
    "small, 8 x 256": (("model=small", "train.batch_size=8", "train.seq_len=256"), 15),
    "tiny, 8 x 64": (("model=tiny", "train.batch_size=8", "train.seq_len=64"), 3),
}


def windows(path, seconds):
    """The start and end of each, with syncing and without."""
    cores, on, off = sorted(os.sched_getaffinity(0)), [], []
    with contextlib.ExitStack() as stack:
        syncer = stack.enter_context(Background(path, "syncer", path))
        for name, core in zip(NAMES, cores, strict=False):
            pinned = "taskset", "--cpu-list", str(core), "nice", "-n5"  # as nice as `diloco train` makes them
            stack.enter_context(Background(path, "island", path, f"--name={name}", prefix=pinned))
        syncer.until("round", round=3)
        for _ in range(PAIRS):
            for number, taken in ((signal.SIGCONT, on), (signal.SIGSTOP, off)):
                syncer.process.send_signal(number)
                time.sleep(seconds / 4)  # until rounds are under way again, or have run out
                began = time.time()
                time.sleep(seconds)
                taken.append((began, time.time()))
    return on, off


def measure(scratch):
    for number, (job, (overrides, seconds)) in enumerate(JOBS.items()):
        prepare(make_spec(f"run.dir={(path := scratch / str(number))}", *SETTINGS, *overrides))
        on, off = windows(path, seconds)
        times = step_times(path).values()
        synced, alone = ([statistics.mean(gaps(times, *window)) for window in each] for each in (on, off))
        rounds = spread((whole_rounds(path, NAMES, *window) for window in on), ".0%")
        yield (
            f"{job}: a step takes {spread(alone, '.3f')} s alone; syncing leaves {ratios(alone, synced, '.1%')}; "
            f"{rounds} of scheduled rounds have both"
        )
