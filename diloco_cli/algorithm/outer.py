"""The outer step: Nesterov SGD on the merged outer gradient, with error feedback for what compression rounds away.

Unless `method.fused_merge=false`, the syncer runs `syncer/fused_kernel.py`, which tests hold to this and `merge`.
"""

from jax import Array

from diloco_cli.algorithm.codecs import Codec, Packed, flush_tiny
from diloco_cli.algorithm.fragments import FragmentState


def outer_step(
    state: FragmentState, gradient: Array, codec: Codec, outer_lr: float, outer_momentum: float
) -> tuple[FragmentState, Packed]:
    """The syncer moves by the update as the islands will decode it, so that all of them keep the same bits."""
    momentum = flush_tiny(outer_momentum * state.momentum + gradient)
    step = outer_lr * (gradient + outer_momentum * momentum) + state.error
    update = codec.encode(step)
    error = flush_tiny(step - codec.decode(update).reshape(step.shape))
    return FragmentState(apply_update(state.values, update, codec), momentum, error), update


def apply_update(values: Array, update: Packed, codec: Codec) -> Array:
    return values - codec.decode(update).reshape(values.shape)


def with_kept_progress(new: Array, old: Array, parameters: Array, sent: Packed, codec: Codec, share: Array) -> Array:
    """An island's parameters once its anchor has moved from `old` to `new`. It kept training after it sent `sent`."""
    return new + share * (parameters - apply_update(old, sent, codec))
