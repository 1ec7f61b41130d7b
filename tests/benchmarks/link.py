"""Time and bytes on a slow link: 4 islands of `model=small`, paced at 0.4 s, H = 24, against `method=data_parallel`.

Each run has a network namespace to itself. In the shaped runs, a delay line holds every packet for 25 ms, and all
traffic, in both directions, shares its one rate. The device's counter sees every byte with its TCP/IP headers.
"""

import contextlib
import itertools
import subprocess
import sys
from pathlib import Path

from benchmarks.delay_line import DelayLine
from benchmarks.figures import ratios, spread, step_times, whole_rounds
from benchmarks.peers import LOOPBACK_ONLY
from benchmarks.plots import draw_bars
from support.command import Background, events, summary

ISLANDS, MBITS, WINDOWS = 4, 80, 3
SETTINGS = f"""
    model=small topology.count={ISLANDS} optimizer=adamw optimizer.lr=1e-3 train.batch_size=1 train.seq_len=32
    train.min_step_seconds=0.4 eval.count=1 eval.tokens=128 checkpoint.every_seconds=9999 wandb.mode=disabled
""".split()
TOKENS_PER_STEP = 32  # of one island
RTT_MS = 50


def carried(process, device):
    lines = Path(f"/proc/{process.pid}/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[0]) for line in lines if line.strip().startswith(f"{device}:"))


def per_step(marks, window):
    return ([(b - a) / window for a, b in itertools.pairwise(each)] for each in zip(*marks, strict=True))


def train(directory, method, line, window):
    """For each window of that many steps: its seconds per step, and the bytes per step on the whole link."""
    prefix, device = (line.prefix, "line0") if line else (LOOPBACK_ONLY, "lo")
    overrides = *SETTINGS, f"method={method}", f"train.steps={(WINDOWS + 1) * window + window // 2}"
    if method == "decoupled":
        overrides += ("method.period=24",)
    with Background(directory, "train", f"run.dir='{directory}'", *overrides, prefix=prefix) as run:
        marks = [
            (run.until("step", island="island-0", step=number * window)["time"], carried(run.process, device))
            for number in range(1, WINDOWS + 2)
        ]
        assert run.wait() == 0, run.output
    seconds, sizes = per_step(marks, window)
    if method == "decoupled":
        whole = whole_rounds(directory, step_times(directory), marks[0][0], marks[-1][0])
        assert whole >= 0.9, f"only {whole:.0%} of scheduled rounds had every island, so the rate does not count"
    return seconds, sizes


def train_in_bf16(line):
    command = *line.prefix, sys.executable, "-m", "benchmarks.bf16_data_parallel"
    with contextlib.ExitStack() as stack:
        first, *_ = (
            stack.enter_context(
                subprocess.Popen([*command, str(rank), str(WINDOWS + 3), *SETTINGS], stdout=subprocess.PIPE, text=True)
            )
            for rank in range(ISLANDS)
        )
        marks = [(float(each.split()[1]), carried(first, "line0")) for each in first.stdout if each.startswith("step")]
    return per_step(marks[1:-1], window=1)


def seconds_per_token(directory):
    """Unlike a window, this has the closing cycle in it, in which every fragment is merged once more."""
    last = events(directory, "round")[-1]
    return (last["time"] - events(directory, "training_began")[0]["time"]) / summary(directory)["tokens"]


def measure(scratch):
    free, our_bytes = train(scratch / "free", "decoupled", None, window=48)
    baseline_free, their_bytes = train(scratch / "baseline-free", "data_parallel", None, window=8)
    with DelayLine() as line:
        line.shape(rtt_ms=RTT_MS, mbps=MBITS)
        shaped, _ = train(scratch / "shaped", "decoupled", line, window=48)
        in_bf16, bf16_bytes = train_in_bf16(line)
        baseline, _ = train(scratch / "baseline", "data_parallel", line, window=1)
    assert max(bf16_bytes) < 0.6 * min(their_bytes), "the bf16 gradients were widened on their way"
    link = f"at {MBITS} Mbit/s and {RTT_MS} ms"
    yield f"decoupled: {spread(free, '.3f')} s a step, and {link} {spread(shaped, '.3f')} s"
    yield f"data_parallel: {spread(baseline_free, '.3f')} s a step, and {link} {spread(baseline, '.2f')} s"
    yield f"a step: {ratios(baseline, shaped, '.1f')} times faster, at {ratios(free, shaped, '.1%')} of unshaped"
    yield (
        f"with bf16 gradients: {spread(in_bf16, '.2f')} s a step, with {ratios(bf16_bytes, their_bytes)} of the bytes; "
        f"decoupled is {ratios(in_bf16, shaped, '.1f')} times faster"
    )
    whole = seconds_per_token(scratch / "free") / seconds_per_token(scratch / "shaped")
    yield f"from the first step to the last merge: {whole:.1%} of unshaped"
    # A byte between two islands counts for both of them, and a byte to or from the syncer for one.
    ours = [each / ISLANDS / TOKENS_PER_STEP for each in our_bytes]
    theirs = [2 * each / ISLANDS / TOKENS_PER_STEP for each in their_bytes]
    yield (
        f"bytes per token that an island sends and receives: {spread(ours, ',.0f')} against {spread(theirs, ',.0f')}; "
        f"{ratios(theirs, ours, '.0f')} times fewer"
    )
    bars = {"diloco": shaped, "data-parallel, bf16": in_bf16, "data-parallel, float32": baseline}
    draw_bars("link", {f"Seconds per paced step {link}": (".2f", bars)})
