"""Muon on a mesh: each device orthogonalizes some whole matrices of a stack, so that none holds or computes them all.

Shapes: N matrices, S a matrix's short side, and L its long one.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh
from optax.contrib import MuonDimensionNumbers

from diloco_cli.spec.abstract_model import Params
from diloco_cli.spec.algorithm import Muon
from diloco_cli.spec.architecture import MESH_AXES
from diloco_cli.spec.weights import Weight
from diloco_cli.train.sharding import sharding, splitting

_ADAMW_STEP_RMS = 0.2  # Muon's steps are scaled to this, so that they are as long as AdamW's
_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315  # the polynomial that takes singular values close to one fastest
_VALUES_AT_ONCE = 2**26  # of the matrices that a device works on together, unless one alone is larger


def muon(settings: Muon, weights: Sequence[Weight], mesh: Mesh, compute_dtype: str) -> optax.GradientTransformation:
    """Returns Muon for the hidden matrices and Adam for the other weights, at a learning rate of one."""
    by_name = {weight.name: weight for weight in weights}

    def orthogonalize(momenta: Params, _params: Params | None) -> Params:
        return jax.tree.map_with_path(
            lambda path, momentum: _orthogonalized(momentum, by_name[path[0].key], mesh, compute_dtype), momenta
        )

    def last_two_axes(momenta: Params) -> dict[str, MuonDimensionNumbers]:
        return jax.tree.map(lambda _: MuonDimensionNumbers(-2, -1), momenta)

    # With no iterations of its own, optax keeps the momentum and scales each matrix to a norm of one.
    momentum = optax.contrib.scale_by_muon(
        ns_steps=0, beta=settings.momentum, eps=settings.eps, weight_dimension_numbers=last_two_axes
    )
    on_matrices = optax.chain(
        momentum,
        optax.stateless(orthogonalize),
        optax.add_decayed_weights(settings.weight_decay),
        optax.scale_by_learning_rate(1.0),
    )
    on_the_rest = optax.adamw(1.0, settings.b1, settings.b2, settings.eps, weight_decay=0.0, nesterov=True)
    labels = {weight.name: "muon" if weight.is_hidden_matrix else "adam" for weight in weights}
    return optax.partition({"muon": on_matrices, "adam": on_the_rest}, labels)


def _orthogonalized(stack: Array, weight: Weight, mesh: Mesh, compute_dtype: str) -> Array:
    """Returns the step for a weight's matrices, whose norms are at most one, with the same sharding."""
    axes = weight.axes_on(mesh.shape)
    splits = []  # each is a mesh axis, and the axis of [N, rows, columns] that it splits
    for side, logical in enumerate(axes[-2:], start=1):
        if logical and logical in MESH_AXES:
            splits += [(axis, side) for axis in splitting(mesh, logical)]
    sharers = math.prod(mesh.shape[axis] for axis, _ in splits)
    partition = sharding(mesh, axes).spec

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=partition, out_specs=partition)
    def on_each_device(parts: Array) -> Array:
        matrices = parts.reshape(-1, *parts.shape[-2:]).astype(compute_dtype)
        count = len(matrices)
        matrices = jnp.pad(matrices, ((0, -count % sharers), (0, 0), (0, 0)))
        for axis, side in splits:  # from parts of all matrices to the whole of a few
            matrices = jax.lax.all_to_all(matrices, axis, split_axis=0, concat_axis=side, tiled=True)
        at_once = max(1, _VALUES_AT_ONCE // matrices[0].size)
        matrices = jax.lax.map(_newton_schulz, matrices, batch_size=at_once)
        for axis, side in reversed(splits):
            matrices = jax.lax.all_to_all(matrices, axis, split_axis=side, concat_axis=0, tiled=True)
        return matrices[:count].reshape(parts.shape).astype(parts.dtype)

    # An orthogonal matrix has a root mean square of one over the root of its long side.
    return _ADAMW_STEP_RMS * math.sqrt(max(weight.shape[-2:])) * on_each_device(stack)


def _newton_schulz(matrix: Array) -> Array:
    """Returns the matrix with the same singular vectors, and singular values close to one."""
    if matrix.shape[0] > matrix.shape[1]:
        return _newton_schulz(matrix.T).T
    a, b, c = _NEWTON_SCHULZ

    def iterate(_: int, x_SL: Array) -> Array:
        gram_SS = x_SL @ x_SL.T
        return a * x_SL + (b * gram_SS + c * gram_SS @ gram_SS) @ x_SL

    return jax.lax.fori_loop(0, Muon.iterations, iterate, matrix, unroll=True)
