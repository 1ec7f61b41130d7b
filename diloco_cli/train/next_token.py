"""The next-token loss. It is taken in chunks, so that the logits never all exist at once.

Shapes: B sequences, L positions, T tokens, D width, V vocabulary, and C chunks of P positions.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array

from diloco_cli.data.eval_sets import TERMS
from diloco_cli.spec.architecture import LanguageModel, ModelWithNewRows, ModelWithTable, RoutedModel, Routing
from diloco_cli.train.backend import MeshBackend
from diloco_cli.train.batch import Batch
from diloco_cli.train.kernels.head import CrossEntropy, Hidden
from diloco_cli.train.objective import Loss, Metrics


@dataclass(frozen=True)
class NextTokenLoss:
    """The objective of language modelling, in nats. A token that is not trained on counts as zero."""

    backend: MeshBackend
    chunks: int

    def count_terms(self, batch: Batch) -> Array:
        return jnp.sum(batch.is_trained_BL)

    def total(self, model: LanguageModel, batch: Batch, weight: Array, reference: LanguageModel | None = None) -> Loss:
        hidden_BLD, routing = self._hidden(model, batch)
        weights_BL = weight * batch.is_trained_BL
        if isinstance(model, ModelWithTable):
            cross_entropy, table_VD, hidden = self._head(model, hidden_BLD)
            value = cross_entropy.total(table_VD, hidden, batch.targets_BL.ravel(), weights_BL.ravel())
        else:
            value = jnp.sum(weights_BL * self._from_own_logits(model, hidden_BLD, batch.targets_BL))
        return Loss(value, routing, {"untrained_tokens": batch.untrained_tokens})

    def by_sequence(self, model: LanguageModel, batch: Batch, reference: LanguageModel | None = None) -> Metrics:
        losses_BL, _ = self.by_token(model, batch)
        return {
            "loss": jnp.where(batch.is_trained_BL, losses_BL, 0).sum(axis=1),
            TERMS: batch.is_trained_BL.sum(axis=1),
        }

    def by_token(self, model: LanguageModel, batch: Batch) -> tuple[Array, Routing | None]:
        """Returns the loss at each position, whether or not it is trained on, and the model's routing."""
        hidden_BLD, routing = self._hidden(model, batch)
        if isinstance(model, ModelWithTable):
            cross_entropy, table_VD, hidden = self._head(model, hidden_BLD)
            losses_T = cross_entropy.by_token(table_VD, hidden, batch.targets_BL.ravel())
            losses_BL = losses_T.reshape(batch.targets_BL.shape)
        else:
            losses_BL = self._from_own_logits(model, hidden_BLD, batch.targets_BL)
        return losses_BL, routing

    def _hidden(self, model: LanguageModel, batch: Batch) -> tuple[Array, Routing | None]:
        if isinstance(model, RoutedModel):
            backend = replace(self.backend, is_padding_BL=batch.is_padding_BL)
            return model.with_routing(batch.inputs_BL, batch.segments_BL, backend)
        return model(batch.inputs_BL, batch.segments_BL, self.backend), None

    def _head(self, model: ModelWithTable, hidden_BLD: Array) -> tuple[CrossEntropy, Array, Hidden]:
        """Returns the loss of the model's head, its table, and its input."""
        table_VD, cap = model.output_table()
        cross_entropy = CrossEntropy(self.backend.mesh, len(table_VD), cap, self.chunks)
        hidden_TD = jax.lax.collapse(hidden_BLD, 0, 2)
        change = model.output_change() if isinstance(model, ModelWithNewRows) else None
        if not change:
            return cross_entropy, table_VD, Hidden(hidden_TD)
        tokens, change_ND = change
        offsets_TN = jnp.matmul(hidden_TD, change_ND.astype(hidden_TD.dtype).T, preferred_element_type=jnp.float32)
        return replace(cross_entropy, offset_tokens=tokens), table_VD, Hidden(hidden_TD, offsets_TN)

    def _from_own_logits(self, model: LanguageModel, hidden_BLD: Array, targets_BL: Array) -> Array:
        """Returns each token's loss for a model with any head, by calling its `logits` on each chunk.

        Chunks cut across positions, so that no sequence moves to another device.
        """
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
            """Pads the positions to a whole number of chunks, and turns [B, L, ...] into [C, B, P, ...]."""
            padding = [(0, 0)] * x_BL.ndim
            padding[1] = (0, -L % self.chunks)
            x_BCP = jnp.pad(x_BL, padding).reshape(B, self.chunks, -1, *x_BL.shape[2:])
            return shard(x_BCP.swapaxes(0, 1), (None, "sequences"))

        if self.chunks == 1:
            return chunk_losses((hidden_BLD, targets_BL))
        losses_CBP = jax.lax.map(jax.checkpoint(chunk_losses, prevent_cse=False), (cut(hidden_BLD), cut(targets_BL)))
        return losses_CBP.swapaxes(0, 1).reshape(B, -1)[:, :L]
