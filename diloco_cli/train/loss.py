"""The next-token loss. It is taken in chunks, so that the logits never all exist at once.

Shapes: B sequences, L positions, X = L + 1 for inputs and targets together, T tokens, D width, V vocabulary, and
C chunks of P positions.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from diloco_cli.data.chat import marks
from diloco_cli.spec.architecture import LanguageModel, ModelWithTable, RoutedModel, Routing
from diloco_cli.train.backend import MeshBackend
from diloco_cli.train.kernels.head import CrossEntropy


@dataclass(frozen=True)
class NextTokenLoss:
    """In nats. A token that is not trained on counts as zero."""

    backend: MeshBackend
    segment_token: int | None  # that begins each document; None if the tokens are marked instead
    chunks: int

    def by_sequence(self, model: LanguageModel, batch_BX: Array) -> Array:
        """Returns each sequence's mean over its positions."""
        hidden_BLD, _ = self._hidden(model, batch_BX)
        targets_BL = marks.ids_of(batch_BX[:, 1:])
        if isinstance(model, ModelWithTable):
            cross_entropy, table_VD = self._cross_entropy(model)
            losses_T = cross_entropy.by_token(table_VD, jax.lax.collapse(hidden_BLD, 0, 2), targets_BL.ravel())
            losses_BL = losses_T.reshape(targets_BL.shape)
        else:
            losses_BL = self._from_own_logits(model, hidden_BLD, targets_BL)
        return jnp.where(marks.is_trained(batch_BX[:, 1:]), losses_BL, 0).mean(axis=1)

    def total(self, model: LanguageModel, batch_BX: Array, weight: Array) -> tuple[Array, Routing | None]:
        """Returns `weight` times the sum over the batch, to be differentiated, and what the routers did."""
        hidden_BLD, routing = self._hidden(model, batch_BX)
        targets_BL = marks.ids_of(batch_BX[:, 1:])
        weights_BL = weight * marks.is_trained(batch_BX[:, 1:])
        if not isinstance(model, ModelWithTable):
            return jnp.sum(weights_BL * self._from_own_logits(model, hidden_BLD, targets_BL)), routing
        cross_entropy, table_VD = self._cross_entropy(model)
        hidden_TD = jax.lax.collapse(hidden_BLD, 0, 2)
        return cross_entropy.total(table_VD, hidden_TD, targets_BL.ravel(), weights_BL.ravel()), routing

    def _hidden(self, model: LanguageModel, batch_BX: Array) -> tuple[Array, Routing | None]:
        inputs_BL = batch_BX[:, :-1]
        starts_BL = marks.is_first(inputs_BL) if self.segment_token is None else inputs_BL == self.segment_token
        arguments = marks.ids_of(inputs_BL), jnp.cumsum(starts_BL, axis=1), self.backend
        if isinstance(model, RoutedModel):
            return model.with_routing(*arguments)
        return model(*arguments), None

    def _cross_entropy(self, model: ModelWithTable) -> tuple[CrossEntropy, Array]:
        table_VD, cap = model.output_table()
        return CrossEntropy(self.backend.mesh, len(table_VD), cap, self.chunks), table_VD

    def _from_own_logits(self, model: LanguageModel, hidden_BLD: Array, targets_BL: Array) -> Array:
        """Serves any head, by calling it on each chunk. Chunks cut across positions, so that no sequence moves."""
        shard = self.backend.shard
        B, L = targets_BL.shape

        def chunk_losses(chunk: tuple[Array, Array]) -> Array:
            hidden_BPD, targets_BP = chunk
            hidden_TD = shard(hidden_BPD.reshape(targets_BP.size, -1), ("batch", None))
            logits_TV = shard(model.logits(hidden_TD), ("batch", "vocab"))
            # A comparison, where a gather would have to cross the devices that share the vocabulary.
            is_target_TV = targets_BP.reshape(-1, 1) == jnp.arange(logits_TV.shape[1])
            losses_T = jax.nn.logsumexp(logits_TV, axis=1) - jnp.sum(jnp.where(is_target_TV, logits_TV, 0), axis=1)
            return losses_T.reshape(targets_BP.shape)

        def cut(x_BL: Array) -> Array:
            padded = jnp.pad(x_BL, [(0, 0), (0, -L % self.chunks), *[(0, 0)] * (x_BL.ndim - 2)])
            return shard(padded.reshape(B, self.chunks, -1, *x_BL.shape[2:]).swapaxes(0, 1), (None, "batch"))

        if self.chunks == 1:
            return chunk_losses((hidden_BLD, targets_BL))
        losses_CBP = jax.lax.map(jax.checkpoint(chunk_losses, prevent_cse=False), (cut(hidden_BLD), cut(targets_BL)))
        return losses_CBP.swapaxes(0, 1).reshape(B, -1)[:, :L]
