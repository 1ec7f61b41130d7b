"""What a layer keeps for its backward pass under each value of `train.remat`."""

import math
from typing import Any

import jax
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from diloco_cli import private_apis

KEPT = "kept"  # names a kernel's results, for `projections` to keep
# A product whose result is more than this many times as wide as its input is quicker to repeat than to store. An
# adapter's second product is one such, and would double what a layer keeps.
_MOST_WIDENING = 8
_policies = jax.checkpoint_policies


def as_projection(x: Array, y: Array) -> Array:
    """Returns `y`, which a kernel has projected from `x`, marked to be kept like any other projection."""
    return checkpoint_name(y, KEPT) if y.shape[-1] <= _MOST_WIDENING * x.shape[-1] else y


def _is_projection(primitive: Any, *operands: Any, **parameters: Any) -> bool:
    """Serves as a policy for `jax.checkpoint` that keeps products with a weight, unless they widen too much."""
    if primitive is not jax.lax.dot_general_p:
        return False
    (_, summed_axes), (batch_axes, _) = parameters["dimension_numbers"]
    if batch_axes:
        return False
    weight = operands[1]
    inputs = math.prod(weight.shape[axis] for axis in summed_axes)
    outputs = weight.size // inputs
    return outputs <= _MOST_WIDENING * inputs


_RESULTS_OF_KERNELS = _policies.save_from_both_policies(
    _policies.save_only_these_names(KEPT), private_apis.is_cudnn_attention
)
POLICIES = {
    "projections": _policies.save_from_both_policies(_is_projection, _RESULTS_OF_KERNELS),
    "full": _policies.nothing_saveable,
}
