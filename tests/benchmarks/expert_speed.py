"""A step with 2 of 16 experts against a dense model of the same active size, in turns in one process."""

import statistics
import time
from pathlib import Path

import numpy as np

from benchmarks.figures import ratios
from diloco_cli.cli.config.compose import compose_spec
from diloco_cli.train import allocator
from diloco_cli.train.compile_cache import compile_afresh
from support.islands import make_train_state, step

STEPS, REPEATS = 30, 15  # the last are measured, since a new router is more uneven than one that has trained
SIZES = {  # width, layers, heads, batch and length
    "as tiny_moe": (64, 2, 2, 8, 64),
    "as small": (256, 4, 4, 8, 256),
    "as small, with a larger batch": (256, 4, 4, 32, 256),
}


def states(width, layers, heads, batch, length):
    model = f"width={width}", f"layers={layers}", f"heads={heads}", f"kv_heads={heads}", f"head_size={width // heads}"
    shared = *(f"model.{each}" for each in model), f"train.batch_size={batch}", f"train.seq_len={length}"
    with_experts = "model=tiny_moe", "model.experts=16", f"model.mlp_width={3 * width // 2}"
    dense = "model=tiny_llama", f"model.mlp_width={3 * width}"
    return [make_train_state(compose_spec([*each, *shared]), compile_afresh) for each in (with_experts, dense)]


def seconds(state, batch):
    began = time.perf_counter()
    step(state, batch, 1e-3)
    return time.perf_counter() - began


def measure(_):
    allocator.keep_freed_memory(devices=1)
    files = sorted(Path(statistics.__file__).parent.glob("*.py"))
    text = np.frombuffer(b"".join(map(Path.read_bytes, files)), np.uint8).astype(np.int32)
    for name, sizes in SIZES.items():
        pair, (batch, length) = states(*sizes), sizes[-2:]
        starts = np.random.default_rng(0).integers(0, len(text) - length, (STEPS, batch, 1))
        times = np.array([[seconds(state, each) for state in pair] for each in text[starts + np.arange(length + 1)]])
        ours, dense = times[-REPEATS:].T
        medians = f"{statistics.median(ours) * 1e3:.1f} against {statistics.median(dense) * 1e3:.1f} ms"
        yield f"{name}, width {sizes[0]}, {batch * length} tokens: {ratios(ours, dense)}; {medians}"
