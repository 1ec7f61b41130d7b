"""The next-token loss, taken a few positions at a time so that the logits never all exist at once.

Shapes: B sequences, L positions, D width, V vocabulary; C chunks of P positions, and T = B * P tokens in one.
"""

import jax
import jax.numpy as jnp
from jax import Array

from diloco_cli.data.chat import marks
from diloco_cli.spec.architecture import Backend, LanguageModel, RoutedModel, Routing


def sequence_losses(
    model: LanguageModel, backend: Backend, batch_BX: Array, segment_token: int | None, chunks: int
) -> tuple[Array, Routing | None]:
    """In nats per position, [B]. A token that is not trained on counts as zero. X = L + 1 holds inputs and targets."""
    inputs_BL, targets_BL = batch_BX[:, :-1], batch_BX[:, 1:]
    starts_BL = marks.is_first(inputs_BL) if segment_token is None else inputs_BL == segment_token
    inputs = marks.ids_of(inputs_BL), jnp.cumsum(starts_BL, axis=1), backend
    hidden_BLD, routing = model.with_routing(*inputs) if isinstance(model, RoutedModel) else (model(*inputs), None)
    losses_BL = _token_losses(model, backend, hidden_BLD, marks.ids_of(targets_BL), chunks)
    return jnp.where(marks.is_trained(targets_BL), losses_BL, 0).mean(axis=1), routing


def _token_losses(model: LanguageModel, backend: Backend, hidden_BLD: Array, targets_BL: Array, chunks: int) -> Array:
    """Chunks cut across the positions, which leaves each device its own sequences."""

    def chunk_losses(chunk: tuple[Array, Array]) -> Array:
        hidden_BPD, targets_BP = chunk
        hidden_TD = backend.shard(hidden_BPD.reshape(targets_BP.size, -1), ("batch", None))
        logits_TV = backend.shard(model.logits(hidden_TD), ("batch", "vocab"))
        # A comparison, where a gather would have to cross the devices that share the vocabulary.
        is_target_TV = targets_BP.reshape(-1, 1) == jnp.arange(logits_TV.shape[1])
        losses_T = jax.nn.logsumexp(logits_TV, axis=1) - jnp.sum(jnp.where(is_target_TV, logits_TV, 0), axis=1)
        return losses_T.reshape(targets_BP.shape)

    if chunks == 1:
        return chunk_losses((hidden_BLD, targets_BL))
    B, L = targets_BL.shape

    def cut(x_BL: Array) -> Array:
        padded = jnp.pad(x_BL, [(0, 0), (0, -L % chunks), *[(0, 0)] * (x_BL.ndim - 2)])
        return backend.shard(padded.reshape(B, chunks, -1, *x_BL.shape[2:]).swapaxes(0, 1), (None, "batch"))

    losses_CBP = jax.lax.map(jax.checkpoint(chunk_losses, prevent_cse=False), (cut(hidden_BLD), cut(targets_BL)))
    return losses_CBP.swapaxes(0, 1).reshape(B, -1)[:, :L]
