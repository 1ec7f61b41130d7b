"""One shard against four, for 135M parameters and two islands: peak memory, and rounds on shaped links."""

import re
import time
from pathlib import Path

from support.command import Background, diloco, status

JOB = """
    data=synthetic topology.count=2 train.batch_size=1 train.seq_len=16 train.steps=100000 method.period=2 eval.count=1
    eval.tokens=16 wandb.mode=disabled checkpoint.keep=1 failure.stragglers.action=none failure.heartbeat_seconds=60
""".split()
MBPS, ROUNDS, WARM_UP_ROUNDS = 12, 24, 12


def megabytes(run, field):
    """Of each shard's process."""
    texts = (Path(f"/proc/{shard['pid']}/status").read_text() for shard in status(run)["syncer"]["shards"])
    return [int(re.search(rf"{field}:\s+(\d+)", text)[1]) * 1024 / 1e6 for text in texts]


def idle_megabytes(path, count):
    """The same processes with a model of 0.1M parameters, at their first round."""
    with Background.train(path, *JOB, f"topology.syncer_shards={count}") as run:
        run.until("round")
        return min(megabytes(run, "VmRSS"))


def peak_megabytes(path, count):
    """Through the first copy, three cycles and a checkpoint after them."""
    with Background.train(path, *JOB, "model=smollm2_135m", f"topology.syncer_shards={count}") as run:
        run.until("checkpoint", where=lambda event: event["round"] >= 72)
        peak = max(megabytes(run, "VmHWM"))
        assert diloco("stop", path).returncode == 0
        return peak


def rounds_per_second(path, count):
    """The run is resumed, so that its first copy need not cross the narrow links."""
    shaped = f"topology.syncer_shards={count}", f"topology.syncer_mbps={MBPS}", "checkpoint.every_seconds=9999"
    resumed = time.time()
    with Background(path, "resume", path, *shaped) as run:
        first = run.until("training_began", after=resumed)["round"] + WARM_UP_ROUNDS
        start, end = (run.until("round", after=resumed, round=first + each)["time"] for each in (0, ROUNDS))
        rounds = [each for each in run.seen if each["event"] == "round" and start < each["time"] <= end]
    return ROUNDS / (end - start), sum(len(each["islands"]) for each in rounds) / len(rounds)


def measure(scratch):
    above_idle = {}
    for count in 1, 4:
        idle, peak = idle_megabytes(scratch / f"idle-{count}", count), peak_megabytes(scratch / str(count), count)
        above_idle[count] = peak - idle
        yield f"{count} shard(s): the largest peaks at {peak:.0f} MB, where an idle one has {idle:.0f} MB"
    yield f"above an idle process, one of four takes {above_idle[4] / above_idle[1]:.1%} of a single syncer's memory"
    rates = {}
    for count, saved_by in (1, 4), (4, 1):
        rates[count], islands = rounds_per_second(scratch / str(saved_by), count)
        yield f"{count} shard(s) at {MBPS} Mbit/s each: {rates[count]:.2f} rounds a second, of {islands:.2f} islands"
    yield f"four shards carry {rates[4] / rates[1]:.2f} times the rounds of one"
