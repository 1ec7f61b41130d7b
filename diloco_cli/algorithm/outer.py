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
    return (
        spec.build("outer") if "outer" in spec.plugins else nesterov(spec.method.outer_lr, spec.method.outer_momentum)
    )


def nesterov(outer_lr: float, outer_momentum: float) -> optax.GradientTransformation:
    def update(gradients: Groups, momenta: Groups, _values: Groups) -> tuple[Groups, Groups]:
        momenta = [flush_tiny(outer_momentum * m + g) for m, g in zip(momenta, gradients, strict=True)]
        return [-outer_lr * (g + outer_momentum * m) for m, g in zip(momenta, gradients, strict=True)], momenta

    return optax.GradientTransformation(optax.tree.zeros_like, update)


def outer_step(
    optimizer: optax.GradientTransformation,
    codec: Codec,
    gradients: Groups,
    values: Groups,
    state: optax.OptState,
    errors: Groups,
) -> tuple[Groups, optax.OptState, Groups, list[Parts]]:
    """The syncer moves by the update as the islands will decode it, so that all of them keep the same bits."""
    changes, state = optimizer.update(gradients, state, values)
    steps = [error - change for error, change in zip(errors, changes, strict=True)]
    # Behind the barrier, the compiler cannot decode anything but the bits that are sent.
    update = jax.lax.optimization_barrier([encode(codec, step) for step in steps])
    errors = [flush_tiny(step - decode_like(step, codec, parts)) for step, parts in zip(steps, update, strict=True)]
    return [apply_update(*each, codec) for each in zip(values, update, strict=True)], state, errors, update


def apply_update(values: Array, update: Parts, codec: Codec) -> Array:
    return flush_denormal(values) - decode_like(values, codec, update)


def with_kept_progress(new: Array, old: Array, parameters: Array, sent: Parts, codec: Codec, share: Array) -> Array:
    """An island's parameters once its anchor has moved from `old` to `new`. It kept training after it sent `sent`."""
    return new + share * (parameters - apply_update(old, sent, codec))


def with_error(anchor: Array, parameters: Array, error: Array, share: float) -> Array:
    """Error feedback on an island: its outer gradient, with a share of all that it has not yet been able to send."""
    return anchor - parameters + share * error
