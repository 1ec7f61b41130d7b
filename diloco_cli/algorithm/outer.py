"""The outer step: Nesterov SGD on the merged outer gradient, with error feedback for what compression rounds away.

With `method.fused_merge`, the syncer runs `syncer/fused_kernel.py` in place of this and `merge`.
"""

from jax import Array

from diloco_cli.algorithm.codecs import Codec, Packed, flush
from diloco_cli.algorithm.fragments import FragmentState


def outer_step(
    state: FragmentState, gradient: Array, codec: Codec, outer_lr: float, outer_momentum: float
) -> tuple[FragmentState, Packed]:
    """The syncer moves by the update as the islands will decode it, so that all of them keep the same bits."""
    momentum = flush(outer_momentum * state.momentum + gradient)
    step = outer_lr * (gradient + outer_momentum * momentum) + state.error
    update = codec.encode(step)
    error = flush(apply_update(step, update, codec))
    return FragmentState(apply_update(state.values, update, codec), momentum, error), update


def apply_update(values: Array, update: Packed, codec: Codec) -> Array:
    return values - codec.decode(update).reshape(values.shape)
