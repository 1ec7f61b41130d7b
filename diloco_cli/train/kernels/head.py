"""The cross-entropy of a linear head, a chunk of tokens at a time, so that the logits never all exist at once.

Each device gathers the table once and works through its own tokens. It takes a chunk's gradients while it has the
chunk's logits, so none is computed twice, and the table's gradient is reduced across the devices once, at the end.

Shapes: T tokens, C chunks of R tokens each, D width, V vocabulary, and N of its tokens with offsets. Inside
`shard_map`, T and V are one device's parts.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from diloco_cli.spec.architecture import soft_cap
from diloco_cli.train.kernels import products
from diloco_cli.train.sharding import splitting


class Hidden(NamedTuple):
    """The hidden states, and what an adapter adds to their products with a few rows of the table."""

    states_TD: Array
    offsets_TN: Array | None = None


Gradients = tuple[Array, Hidden]  # by the table and by the hidden states


@dataclass(frozen=True)
class CrossEntropy:
    """The loss of a model whose logits are the products of its hidden states with a table.

    The methods named `_own_...` run on each device. Their `columns` are that device's shard of the table.
    """

    mesh: Mesh
    vocab_size: int
    cap: float | None
    chunks: int
    offset_tokens: tuple[int, ...] = ()

    def by_token(self, table_VD: Array, hidden: Hidden, targets_T: Array) -> Array:
        """Returns each token's loss in nats. Its backward pass computes the logits again, which `total` need not."""
        return _by_token(self, table_VD, hidden, targets_T)

    def total(self, table_VD: Array, hidden: Hidden, targets_T: Array, weights_T: Array) -> Array:
        """Returns the weighted sum of the tokens' losses. It has gradients by the table and the hidden states."""
        return _with_gradients(self.total_and_gradients, table_VD, hidden, targets_T, weights_T)

    def losses(self, table_VD: Array, hidden: Hidden, targets_T: Array) -> Array:
        tokens = PartitionSpec(self._batch_axes)
        on_each_device = self._on_each_device(self._own_losses, (self._table_spec, tokens, tokens), tokens)
        return on_each_device(table_VD, hidden, targets_T)

    def total_and_gradients(
        self, table_VD: Array, hidden: Hidden, targets_T: Array, weights_T: Array
    ) -> tuple[Array, Gradients]:
        tokens = PartitionSpec(self._batch_axes)
        on_each_device = self._on_each_device(
            self._own_total_and_gradients,
            in_specs=(self._table_spec, tokens, tokens, tokens),
            out_specs=(PartitionSpec(), (self._table_spec, tokens)),
        )
        return on_each_device(table_VD, hidden, targets_T, weights_T)

    @property
    def _batch_axes(self) -> tuple[str, ...]:
        return splitting(self.mesh, "batch")

    @property
    def _column_axes(self) -> tuple[str, ...]:
        return splitting(self.mesh, "embed")

    @property
    def _vocab_axes(self) -> tuple[str, ...]:
        """The mesh's axes that split the vocabulary. One that they do not divide, such as GPT-2's, stays whole."""
        return splitting(self.mesh, "vocab") if self.vocab_size % self.mesh.shape["tensor"] == 0 else ()

    @property
    def _table_spec(self) -> PartitionSpec:
        return PartitionSpec(self._vocab_axes, self._column_axes)

    def _on_each_device(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        if self.mesh.size == 1:
            return function
        return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def _own_losses(self, columns: Array, hidden: Hidden, targets_T: Array) -> Array:
        table_DV = self._gathered(columns, hidden.states_TD)

        def chunk_losses(chunk: tuple[Hidden, Array]) -> Array:
            hidden_of_chunk, targets_R = chunk
            losses_R, _ = self._losses_and_slopes(self._products(hidden_of_chunk, table_DV), targets_R)
            return losses_R

        losses_CR = jax.lax.map(chunk_losses, jax.tree.map(self._in_chunks, (hidden, targets_T)))
        return losses_CR.ravel()[: len(targets_T)]

    def _own_total_and_gradients(
        self, columns: Array, hidden: Hidden, targets_T: Array, weights_T: Array
    ) -> tuple[Array, Gradients]:
        table_DV = self._gathered(columns, hidden.states_TD)

        def add_chunk(dtable_DV: Array, chunk: tuple[Hidden, Array, Array]) -> tuple[Array, Any]:
            hidden_of_chunk, targets_R, weights_R = chunk
            hidden_RD, offsets_RN = hidden_of_chunk
            losses_R, slopes_RV = self._losses_and_slopes(self._products(hidden_of_chunk, table_DV), targets_R)
            # In float32, the two products below would take twice as long as the one above.
            dlogits_RV = (slopes_RV * weights_R[:, None]).astype(hidden_RD.dtype)
            dtable_DV += products.over_tokens(hidden_RD, dlogits_RV)
            doffsets_RN = None
            if offsets_RN is not None:
                doffsets_RN = products.in_float32("rv,nv->rn", dlogits_RV, self._offset_rows(table_DV))
            dhidden_RD = products.rounded("rv,dv->rd", dlogits_RV, table_DV)
            return dtable_DV, (jnp.sum(losses_R * weights_R), Hidden(dhidden_RD, doffsets_RN))

        def joined(gradient_CR: Array) -> Array:
            """Puts a gradient's chunks together, and adds up the parts of the devices that share the vocabulary."""
            return jax.lax.psum(jax.lax.collapse(gradient_CR, 0, 2)[: len(targets_T)], self._vocab_axes)

        chunks = jax.tree.map(self._in_chunks, (hidden, targets_T, weights_T))
        zeros_DV = jnp.zeros(table_DV.shape, jnp.float32)
        dtable_DV, (totals_C, dhidden_by_chunk) = jax.lax.scan(add_chunk, zeros_DV, chunks)

        total = jax.lax.psum(totals_C.sum(), self._batch_axes)
        dhidden = jax.tree.map(joined, dhidden_by_chunk)
        dcolumns = jax.lax.psum_scatter(dtable_DV, self._column_axes, tiled=True).T
        dcolumns = jax.lax.psum(dcolumns, splitting(self.mesh, "replicas"))
        return total, (dcolumns.astype(columns.dtype), dhidden)

    def _products(self, hidden: Hidden, table_DV: Array) -> Array:
        """Returns a chunk's logits before any cap."""
        products_RV = products.in_float32("rd,dv->rv", hidden.states_TD, table_DV)
        if hidden.offsets_TN is None:
            return products_RV
        return products_RV + products.in_float32(
            "rn,nv->rv", hidden.offsets_TN.astype(table_DV.dtype), self._offset_rows(table_DV)
        )

    def _offset_rows(self, table_DV: Array) -> Array:
        """Returns ones and zeros, [N, V], that say which of this device's rows each offset is for."""
        return self._is_own_row(jnp.array(self.offset_tokens), table_DV.shape[1]).astype(table_DV.dtype)

    def _is_own_row(self, tokens: Array, own_rows: int) -> Array:
        """Compares each token with each of the rows of the table that this device has."""
        first_row = own_rows * jax.lax.axis_index(self._vocab_axes) if self._vocab_axes else 0
        return tokens[:, None] == first_row + jnp.arange(own_rows)

    def _gathered(self, columns: Array, hidden_TD: Array) -> Array:
        """Gathers the table's columns from all devices, as [D, V] in the type of the hidden states.

        Collectives work along the outermost axis, so each device transposes its own columns, and none the whole table.
        """
        return jax.lax.all_gather(columns.astype(hidden_TD.dtype).T, self._column_axes, tiled=True)

    def _in_chunks(self, by_token: Array) -> Array:
        """Turns [T, ...] into [C, R, ...]. The last chunk is padded with zeros, which as weights count for nothing."""
        padding = [(0, -len(by_token) % self.chunks)] + [(0, 0)] * (by_token.ndim - 1)
        return jnp.pad(by_token, padding).reshape(self.chunks, -1, *by_token.shape[1:])

    def _losses_and_slopes(self, products_RV: Array, targets_R: Array) -> tuple[Array, Array]:
        """Returns each token's loss, and its derivative by the token's products with the table's rows."""
        logits_RV = soft_cap(products_RV, self.cap)
        is_target_RV = self._is_own_row(targets_R, logits_RV.shape[1])

        largest_R = jax.lax.pmax(logits_RV.max(axis=1), self._vocab_axes)
        shifted_RV = logits_RV - largest_R[:, None]
        odds_RV = jnp.exp(shifted_RV)
        own_sums = odds_RV.sum(axis=1), jnp.where(is_target_RV, shifted_RV, 0).sum(axis=1)
        all_odds_R, target_R = jax.lax.psum(own_sums, self._vocab_axes)

        slopes_RV = odds_RV / all_odds_R[:, None] - is_target_RV
        if self.cap:
            slopes_RV *= 1 - (logits_RV / self.cap) ** 2
        return jnp.log(all_odds_R) - target_R, slopes_RV


@functools.partial(jax.custom_vjp, nondiff_argnums=[0])
def _with_gradients(total_and_gradients: Callable[..., tuple[Array, Gradients]], *arguments: Any) -> Array:
    """Returns the total, and makes JAX use the gradients that came with it. The compiler drops any that is unused."""
    return total_and_gradients(*arguments)[0]


def _forward(total_and_gradients: Callable[..., tuple[Array, Gradients]], *arguments: Any) -> tuple[Array, Gradients]:
    return total_and_gradients(*arguments)


def _backward(_: object, gradients: Gradients, scale: Array) -> tuple[Array, Hidden, None, None]:
    dtable_VD, dhidden = jax.tree.map(lambda gradient: (scale * gradient).astype(gradient.dtype), gradients)
    return dtable_VD, dhidden, None, None


_with_gradients.defvjp(_forward, _backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=[0])
def _by_token(cross_entropy: CrossEntropy, *arguments: Any) -> Array:
    """Returns the tokens' losses. Their gradient is that of a total whose weights are the incoming gradient."""
    return cross_entropy.losses(*arguments)


def _by_token_forward(cross_entropy: CrossEntropy, *arguments: Any) -> tuple[Array, Any]:
    return cross_entropy.losses(*arguments), arguments


def _by_token_backward(cross_entropy: CrossEntropy, arguments: Any, weights_T: Array) -> tuple[Array, Hidden, None]:
    table_VD, hidden, targets_T = arguments
    _, (dtable_VD, dhidden) = cross_entropy.total_and_gradients(table_VD, hidden, targets_T, weights_T)
    return dtable_VD, dhidden, None


_by_token.defvjp(_by_token_forward, _by_token_backward)
