"""A step with 2 of 16 experts against a dense model of the same active size, in turns in one process."""

import statistics
import time

import numpy as np

from benchmarks.figures import ratios
from diloco_cli.cli.config.compose import compose_spec
from diloco_cli.train import allocator
from diloco_cli.train.compile_cache import compile_afresh
from support.islands import make_train_state, step

REPEATS = 9
SIZES = {  # width, layers, heads, batch and length
    "as tiny_moe": (64, 2, 2, 8, 64),
    "as small": (256, 4, 4, 8, 256),
    "wide": (512, 2, 8, 8, 256),
}


def states(width, layers, heads, batch, length):
    model = f"width={width}", f"layers={layers}", f"heads={heads}", f"kv_heads={heads}", f"head_size={width // heads}"
    shared = *(f"model.{each}" for each in model), f"train.batch_size={batch}", f"train.seq_len={length}"
    with_experts = "model=tiny_moe", "model.experts=16", f"model.mlp_width={3 * width // 2}"
    dense = "model=tiny_llama", f"model.mlp_width={3 * width}"
    return [make_train_state(compose_spec([*each, *shared]), compile_afresh) for each in (with_experts, dense)]


def seconds(state, batch):
    began = time.perf_counter()
    step(state, batch, 1e-4)
    return time.perf_counter() - began


def measure(_):
    allocator.keep_freed_memory(devices=1)
    for name, sizes in SIZES.items():
        pair, rng = states(*sizes), np.random.default_rng(0)
        batches = rng.integers(0, 256, (REPEATS + 2, sizes[-2], sizes[-1] + 1), dtype=np.int32)
        ours, dense = zip(*([seconds(state, batch) for state in pair] for batch in batches), strict=True)
        times = f"{statistics.median(ours) * 1e3:.1f} against {statistics.median(dense) * 1e3:.1f} ms"
        yield f"{name}, width {sizes[0]}, {sizes[-2] * sizes[-1]} tokens: {ratios(ours[2:], dense[2:])}; {times}"
