"""How the islands' outer gradients become one.

Shapes: N islands, R rows, W values in a row. The weights add up to one.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from diloco_cli.algorithm.fragments import RowGroup
from diloco_cli.plugins import MergeRule
from diloco_cli.spec.algorithm import Method
from diloco_cli.spec.run import RunSpec


def merge_rules(spec: RunSpec, groups: Sequence[RowGroup]) -> list[MergeRule]:
    """Returns the function that merges each of the row groups."""
    if "method.merge" in spec.plugins:
        return [spec.build("method.merge")] * len(groups)
    return [radial_directional_average if is_radial(spec.method, group) else mean for group in groups]


def is_radial(method: Method, group: RowGroup) -> bool:
    """Returns whether a row group is merged by RDA, rather than by the plain mean."""
    return method.merge == "rda" and not (group.is_embedding or group.role in method.mean_for)


def mean(gradients_NRW: Array, weights_N: Array, is_embedding: bool = False) -> Array:
    return jnp.tensordot(weights_N, gradients_NRW, axes=1)


def radial_directional_average(gradients_NRW: Array, weights_N: Array, is_embedding: bool = False) -> Array:
    """Gives each row the mean direction and the mean length (RDA). The plain mean shrinks where islands disagree."""
    return _direction(mean(_direction(gradients_NRW), weights_N)) * mean(_length(gradients_NRW), weights_N)


def agreement(gradients_NRW: Array, weights_N: Array, is_radial: bool) -> tuple[Array, Array]:
    """Returns the length that averaging leaves, and the length that it would leave if all islands were parallel.

    Both are summed over rows.
    """
    lengths_R1 = mean(_length(gradients_NRW), weights_N)
    averaged_NRW = _direction(gradients_NRW) * lengths_R1 if is_radial else gradients_NRW
    return _length(mean(averaged_NRW, weights_N)).sum(), lengths_R1.sum()


def _length(rows: Array) -> Array:
    return jnp.linalg.norm(rows, axis=-1, keepdims=True)


def _direction(rows: Array) -> Array:
    """Returns the rows scaled to a length of one. A row of zeros has no direction, and stays zero."""
    length = _length(rows)
    return rows / jnp.where(length > 0, length, 1)
