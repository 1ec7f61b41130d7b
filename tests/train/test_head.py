"""The chunked cross-entropy and its own gradients, against the definition and JAX's."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh

from diloco_cli.spec import topology
from diloco_cli.spec.architecture import soft_cap
from diloco_cli.train.kernels.head import CrossEntropy, Hidden


def mesh_of(**sizes):
    axes = topology.Mesh.of(**sizes).sizes
    return Mesh(np.reshape(jax.devices()[: np.prod(list(axes.values()))], tuple(axes.values())), tuple(axes))


def inputs(vocab_size, dtype):
    rng = np.random.default_rng(0)
    table, hidden = rng.normal(size=(vocab_size, 12)).astype("f4"), jnp.asarray(rng.normal(size=(56, 12)), dtype)
    return table, hidden, rng.integers(vocab_size, size=56), (rng.random(56) * (rng.random(56) < 0.8)).astype("f4")


@pytest.mark.parametrize(
    ("axes", "vocab_size", "cap", "chunks", "dtype", "offset_tokens"),
    [
        ({}, 30, None, 1, "float32", ()),
        ({}, 30, 3.0, 5, "float32", (7,)),
        ({"data": 2, "fsdp": 2, "tensor": 2}, 30, 3.0, 3, "float32", (2, 29)),
        ({"expert": 2, "fsdp": 4}, 30, None, 2, "float32", ()),
        ({"fsdp": 2, "tensor": 2}, 31, None, 3, "float32", ()),  # a vocabulary that the mesh does not divide
        ({"fsdp": 2, "tensor": 2}, 30, 3.0, 3, "bfloat16", (2, 29)),
    ],
    ids=str,
)
def test_losses_and_gradients_are_those_of_the_definition(axes, vocab_size, cap, chunks, dtype, offset_tokens):
    table, hidden, targets, weights = inputs(vocab_size, dtype)
    cross_entropy = CrossEntropy(mesh_of(**axes), vocab_size, cap, chunks, offset_tokens)
    hidden = Hidden(hidden, hidden[:, : len(offset_tokens)].astype("f4") if offset_tokens else None)

    def by_definition(table, hidden):
        products = hidden.states_TD.astype("f4") @ table.astype(dtype).astype("f4").T
        if offset_tokens:
            products = products.at[:, np.array(offset_tokens)].add(hidden.offsets_TN)
        logits = soft_cap(products, cap)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        return 3 * losses @ weights, losses

    def chunked(table, hidden):
        losses = cross_entropy.by_token(*jax.lax.stop_gradient((table, hidden)), targets)
        return 3 * cross_entropy.total(table, hidden, targets, weights), losses

    found, expected = (
        jax.tree.leaves(jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))(table, hidden))
        for loss in (chunked, by_definition)
    )
    tolerance = 1e-5 if dtype == "float32" else 2e-2
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours.astype("f4"), theirs.astype("f4"), atol=tolerance * float(abs(theirs).max()))
