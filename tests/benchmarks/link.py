"""Time and bytes on a slow link: 4 islands of `model=small`, paced at 0.4 s, H = 24, against `method=data_parallel`.

Each run has a network namespace to itself, in which `tc` limits the loopback device. So all traffic, in both
directions, shares the one rate, and the device's counter sees every byte with its TCP/IP headers.
"""

import itertools
from pathlib import Path

from benchmarks.figures import ratios, spread, step_times, whole_rounds
from benchmarks.peers import LOOPBACK_ONLY
from support.command import Background, events, summary

ISLANDS, MBITS, WINDOWS = 4, 80, 3
SETTINGS = f"""
    model=small topology.count={ISLANDS} optimizer=adamw optimizer.lr=1e-3 train.batch_size=1 train.seq_len=32
    train.min_step_seconds=0.4 eval.count=1 eval.tokens=128 checkpoint.every_seconds=9999 wandb.mode=disabled
""".split()
TOKENS_PER_STEP = 32  # of one island
SHAPE = (
    f"PATH=$PATH:/usr/sbin; ip link set lo mtu 1500; tc qdisc add dev lo root tbf rate {MBITS}mbit burst 64kb limit 4mb"
)


def carried(run):
    lines = Path(f"/proc/{run.process.pid}/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[0]) for line in lines if line.strip().startswith("lo:"))


def train(directory, method, is_shaped, window):
    """For each window of that many steps: its seconds per step, and the bytes per step on the whole link."""
    prefix = (*LOOPBACK_ONLY, *(("sh", "-ec", f'{SHAPE}; exec "$@"', "-") if is_shaped else ()))
    overrides = *SETTINGS, f"method={method}", f"train.steps={(WINDOWS + 1) * window + window // 2}"
    with Background(directory, "train", f"run.dir='{directory}'", *overrides, prefix=prefix) as run:
        marks = [
            (run.until("step", island="island-0", step=number * window)["time"], carried(run))
            for number in range(1, WINDOWS + 2)
        ]
        assert run.wait() == 0, run.output
    seconds, sizes = ([(b - a) / window for a, b in itertools.pairwise(each)] for each in zip(*marks, strict=True))
    if method == "decoupled":
        whole = whole_rounds(directory, step_times(directory), marks[0][0], marks[-1][0])
        assert whole >= 0.9, f"only {whole:.0%} of scheduled rounds had every island, so the rate does not count"
    return seconds, sizes


def seconds_per_token(directory):
    """Unlike a window, this has the closing cycle in it, in which every fragment is merged once more."""
    last = events(directory, "round")[-1]
    return (last["time"] - events(directory, "training_began")[0]["time"]) / summary(directory)["tokens"]


def measure(scratch):
    free, our_bytes = train(scratch / "free", "decoupled", is_shaped=False, window=48)
    shaped, _ = train(scratch / "shaped", "decoupled", is_shaped=True, window=48)
    baseline_free, their_bytes = train(scratch / "baseline-free", "data_parallel", is_shaped=False, window=8)
    baseline, _ = train(scratch / "baseline", "data_parallel", is_shaped=True, window=1)
    yield f"decoupled: {spread(free, '.3f')} s a step, and at {MBITS} Mbit/s {spread(shaped, '.3f')} s"
    yield f"data_parallel: {spread(baseline_free, '.3f')} s a step, and at {MBITS} Mbit/s {spread(baseline, '.2f')} s"
    yield f"a step: {ratios(baseline, shaped, '.1f')} times faster, at {ratios(free, shaped, '.1%')} of unshaped"
    whole = seconds_per_token(scratch / "free") / seconds_per_token(scratch / "shaped")
    yield f"from the first step to the last merge: {whole:.1%} of unshaped"
    # A byte between two islands counts for both of them, and a byte to or from the syncer for one.
    ours = [each / ISLANDS / TOKENS_PER_STEP for each in our_bytes]
    theirs = [2 * each / ISLANDS / TOKENS_PER_STEP for each in their_bytes]
    yield (
        f"bytes per token that an island sends and receives: {spread(ours, ',.0f')} against {spread(theirs, ',.0f')}; "
        f"{ratios(theirs, ours, '.0f')} times fewer"
    )
