"""The outer step: an optimizer on the merged outer gradient, with error feedback for what compression rounds away.

A fragment is a list of row groups here. For the built-in optimizer, merges and dense codecs, the syncer runs
`syncer/fused_kernel.py` instead, which tests hold to this and `merge`.
"""

import jax
import optax
from jax import Array

from diloco_cli.algorithm.codecs import Parts, decode_like, encode, flush_denormal, flush_tiny
from diloco_cli.plugins import Codec
from diloco_cli.spec.run import RunSpec

Groups = list[Array]


def outer_optimizer(spec: RunSpec) -> optax.GradientTransformation:
    if "outer" in spec.plugins:
        return spec.build("outer")
    return nesterov(spec.method.outer_lr, spec.method.outer_momentum)


def nesterov(outer_lr: float, outer_momentum: float) -> optax.GradientTransformation:
    """Returns SGD with Nesterov momentum, in which tiny momenta are flushed to zero."""

    def update(gradients: Groups, momenta: Groups, _values: Groups) -> tuple[Groups, Groups]:
        momenta = [flush_tiny(outer_momentum * m + g) for m, g in zip(momenta, gradients, strict=True)]
        changes = [-outer_lr * (g + outer_momentum * m) for m, g in zip(momenta, gradients, strict=True)]
        return changes, momenta

    return optax.GradientTransformation(optax.tree.zeros_like, update)


def outer_step(
    optimizer: optax.GradientTransformation,
    codec: Codec,
    gradients: Groups,
    values: Groups,
    state: optax.OptState,
    errors: Groups,
) -> tuple[Groups, optax.OptState, Groups, list[Parts]]:
    """Takes one step. Returns the new values, the optimizer's state, the rounding errors and the encoded update.

    The syncer moves by the update as the islands will decode it, so that all of them keep the same bits.
    """
    changes, state = optimizer.update(gradients, state, values)
    steps = [error - change for error, change in zip(errors, changes, strict=True)]
    # Behind the barrier, the compiler cannot decode anything but the bits that are sent.
    update = jax.lax.optimization_barrier([encode(codec, step) for step in steps])
    errors = [flush_tiny(step - decode_like(step, codec, parts)) for step, parts in zip(steps, update, strict=True)]
    values = [apply_update(group, parts, codec) for group, parts in zip(values, update, strict=True)]
    return values, state, errors, update


def apply_update(values: Array, update: Parts, codec: Codec) -> Array:
    """Returns the values minus the decoded update, with the same bits on every kind of device."""
    return flush_denormal(values) - decode_like(values, codec, update)


def with_kept_progress(new: Array, old: Array, parameters: Array, sent: Parts, codec: Codec, share: Array) -> Array:
    """Returns an island's parameters once its anchor has moved from `old` to `new`.

    The island kept training after it contributed `sent`, and keeps a `share` of that progress.
    """
    return new + share * (parameters - apply_update(old, sent, codec))


def with_error(anchor: Array, parameters: Array, error: Array, share: float) -> Array:
    """Returns an island's outer gradient, plus a share of the `error` that it has not yet been able to send."""
    return anchor - parameters + share * error
