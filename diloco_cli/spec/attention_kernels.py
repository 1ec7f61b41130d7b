"""Which attention kernel an island uses."""

from typing import Literal

from diloco_cli.spec.hardware import Chip
from diloco_cli.spec.run import RunSpec

Kernel = Literal["plain", "splash", "cudnn"]

SPLASH_LANES = 128
_CUDNN_MAX_HEAD_SIZE = 256  # from Hopper on
_FASTEST: dict[str, Kernel] = {"tpu": "splash", "gpu": "cudnn", "cpu": "plain"}


def choose(spec: RunSpec, chip: Chip) -> Kernel:
    if spec.train.attention != "auto":
        return spec.train.attention
    return "plain" if obstacle(spec, _FASTEST[chip.platform], chip) else _FASTEST[chip.platform]


def why_not_faster(spec: RunSpec, chip: Chip) -> str | None:
    fastest = _FASTEST[chip.platform]
    reason = obstacle(spec, fastest, chip)
    return f"{fastest} needs {reason}" if reason else None


def obstacle(spec: RunSpec, kernel: Kernel, chip: Chip) -> str | None:
    """What the kernel needs, and does not have."""
    if kernel == "plain":
        return None
    layers = spec.model.architecture().attention_layers()
    sizes, length = {layer.head_size for layer in layers}, spec.train.seq_len
    needs = {
        "splash": {
            "a TPU": chip.platform == "tpu",
            f"a train.seq_len that is a multiple of {SPLASH_LANES}": length % SPLASH_LANES == 0,
            f"a head size that is a multiple of {SPLASH_LANES}": all(size % SPLASH_LANES == 0 for size in sizes),
        },
        "cudnn": {
            "a GPU": chip.platform == "gpu",
            "train.compute_dtype=bfloat16": spec.train.compute_dtype == "bfloat16",
            "attention scores without a cap": not any(getattr(layer, "score_cap", None) for layer in layers),
            "an even train.seq_len": length % 2 == 0,
            f"a head size that is a multiple of 8, up to {_CUDNN_MAX_HEAD_SIZE}": all(
                size % 8 == 0 and size <= _CUDNN_MAX_HEAD_SIZE for size in sizes
            ),
        },
    }
    return next((need for need, is_met in needs[kernel].items() if not is_met), None)
