"""Which attention kernel an island uses."""

import math
from typing import Literal

from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import Shape

Kernel = Literal["plain", "blockwise", "splash", "cudnn"]

SPLASH_LANES = 128
QUERY_BLOCK = 512  # queries in one block of the blockwise kernel
CPU_QUERY_BLOCK = 128  # the same on a CPU, whose cache then holds the block's scores
LONGEST_PLAIN_ON_CPU = 256  # up to this length, blocks would save less time than they take to compile
_LONGEST_MASK = 2**15  # cuDNN gets its documents as a mask, and for a longer sequence that takes too much memory
_CUDNN_QUERY_BLOCK = 2**12
_CAUSAL_LOOPS = 4  # the most loops that the blockwise kernel divides its blocks among
_FASTEST_FIRST: dict[str, tuple[Kernel, ...]] = {
    "tpu": ("splash", "plain"),
    "gpu": ("cudnn", "blockwise"),
    "cpu": ("blockwise",),
}
# The major compute capabilities on which cuDNN takes large heads: Hopper, and Blackwell in data centres. An RTX 5090 is
# 12, and has too little shared memory.
_WITH_LARGE_HEADS = 9, 10


def choose(spec: RunSpec, shape: Shape) -> Kernel:
    """Returns the kernel that `train.attention` names or, for `auto`, the fastest one that applies."""
    if spec.train.attention != "auto":
        return spec.train.attention
    if shape.chip.platform == "cpu" and spec.train.seq_len <= LONGEST_PLAIN_ON_CPU:
        return "plain"
    return next(kernel for kernel in _FASTEST_FIRST[shape.chip.platform] if not obstacle(spec, kernel, shape))


def query_block(platform: str) -> int:
    """Returns how many queries the blockwise kernel takes at once."""
    return CPU_QUERY_BLOCK if platform == "cpu" else QUERY_BLOCK


def cudnn_queries(length: int) -> int:
    """Returns how many queries of a sequence cuDNN's kernel takes at once."""
    return length if length <= _LONGEST_MASK else _CUDNN_QUERY_BLOCK


def loops_of_blocks(count: int, block: int, window: int | None) -> list[tuple[range, int]]:
    """Returns the loops of the blockwise kernel: for each, the numbers of its blocks and how many keys they take.

    With a short window one loop serves all. Otherwise each further loop saves arithmetic, and costs compile time.
    """
    length = count * block
    keys_in_reach = block * (1 + math.ceil((window - 1) / block)) if window else length
    is_window_short = 2 * keys_in_reach <= length
    blocks_per_loop = count if is_window_short else math.ceil(count / _CAUSAL_LOOPS)
    loops = (range(first, min(first + blocks_per_loop, count)) for first in range(0, count, blocks_per_loop))
    return [(numbers, min(keys_in_reach, numbers.stop * block)) for numbers in loops]


def why_not_faster(spec: RunSpec, shape: Shape) -> str | None:
    """Returns why the chip's fastest kernel does not apply, or None if it does."""
    fastest = _FASTEST_FIRST[shape.chip.platform][0]
    reason = obstacle(spec, fastest, shape)
    return f"{fastest} needs {reason}" if reason else None


def obstacle(spec: RunSpec, kernel: Kernel, shape: Shape) -> str | None:
    """Returns the first thing that the kernel needs and does not have, or None if it applies."""
    if kernel in ("plain", "blockwise"):
        return None
    chip = shape.chip
    layers = spec.model.architecture().attention_layers()
    length = spec.train.seq_len
    largest_head = 256 if int(chip.compute_capability) in _WITH_LARGE_HEADS else 128
    needs = {
        "splash": {
            "a TPU": chip.platform == "tpu",
            f"a train.seq_len that is a multiple of {SPLASH_LANES}": length % SPLASH_LANES == 0,
        },
        "cudnn": {
            "a GPU": chip.platform == "gpu",
            "a compute capability of 8.0 or more": chip.has_bfloat16,
            "train.compute_dtype=bfloat16": shape.compute_dtype != "float32",
            "attention scores without a cap": not any(getattr(layer, "score_cap", None) for layer in layers),
            "an even train.seq_len": length % 2 == 0,
            f"a head size that is a multiple of 8, up to {largest_head} on this GPU": all(
                layer.head_size % 8 == 0 and layer.head_size <= largest_head for layer in layers
            ),
        },
    }
    return next((need for need, is_met in needs[kernel].items() if not is_met), None)
