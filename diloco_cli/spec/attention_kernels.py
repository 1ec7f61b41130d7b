"""Which attention kernel an island uses."""

from typing import Literal

from diloco_cli.spec.hardware import Chip
from diloco_cli.spec.run import RunSpec

Kernel = Literal["plain", "blockwise", "splash", "cudnn"]

SPLASH_LANES = 128
QUERY_BLOCK = 512  # of the blockwise kernel
_AMPERE, _HOPPER = 8.0, 9.0  # compute capabilities
_FASTEST_FIRST: dict[str, tuple[Kernel, ...]] = {
    "tpu": ("splash", "plain"),
    "gpu": ("cudnn", "blockwise"),
    "cpu": ("plain",),
}


def choose(spec: RunSpec, chip: Chip) -> Kernel:
    if spec.train.attention != "auto":
        return spec.train.attention
    return next(kernel for kernel in _FASTEST_FIRST[chip.platform] if not obstacle(spec, kernel, chip))


def why_not_faster(spec: RunSpec, chip: Chip) -> str | None:
    fastest = _FASTEST_FIRST[chip.platform][0]
    reason = obstacle(spec, fastest, chip)
    return f"{fastest} needs {reason}" if reason else None


def obstacle(spec: RunSpec, kernel: Kernel, chip: Chip) -> str | None:
    """What the kernel needs, and does not have."""
    if kernel in ("plain", "blockwise"):
        return None
    layers = spec.model.architecture().attention_layers()
    sizes, length = {layer.head_size for layer in layers}, spec.train.seq_len
    largest_head = 256 if chip.compute_capability >= _HOPPER else 128
    needs = {
        "splash": {
            "a TPU": chip.platform == "tpu",
            f"a train.seq_len that is a multiple of {SPLASH_LANES}": length % SPLASH_LANES == 0,
            f"a head size that is a multiple of {SPLASH_LANES}": all(size % SPLASH_LANES == 0 for size in sizes),
        },
        "cudnn": {
            "a GPU": chip.platform == "gpu",
            f"a compute capability of {_AMPERE} or more": chip.compute_capability >= _AMPERE,
            "train.compute_dtype=bfloat16": spec.train.compute_dtype == "bfloat16",
            "attention scores without a cap": not any(getattr(layer, "score_cap", None) for layer in layers),
            "an even train.seq_len": length % 2 == 0,
            f"a head size that is a multiple of 8, up to {largest_head} on this GPU": all(
                size % 8 == 0 and size <= largest_head for size in sizes
            ),
        },
    }
    return next((need for need, is_met in needs[kernel].items() if not is_met), None)
