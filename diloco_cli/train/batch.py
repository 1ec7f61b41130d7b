"""A batch as a model and an objective see it. Nothing else in `train` knows how sequences are stored.

Shapes: B sequences, L positions, and X = L + 1 for inputs and targets together.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from diloco_cli.data.chat import marks


class Batch(NamedTuple):
    inputs_BL: Array
    segments_BL: Array  # a token attends only to those that have its own number
    targets_BL: Array
    is_trained_BL: Array  # whether the loss is on that target, which it is not for prompts and padding
    is_padding_BL: Array | None = None  # of the inputs; plain text has none

    @classmethod
    def of(cls, sequences_BX: Array, segment_token: int | None) -> Self:
        """Unpacks stored sequences. A segment begins at each `segment_token`, or at each mark if that is None."""
        inputs_BL = sequences_BX[:, :-1]
        targets_BL = sequences_BX[:, 1:]
        starts_BL = marks.is_first(inputs_BL) if segment_token is None else inputs_BL == segment_token
        return cls(
            inputs_BL=marks.ids_of(inputs_BL),
            segments_BL=jnp.cumsum(starts_BL, axis=1),
            targets_BL=marks.ids_of(targets_BL),
            is_trained_BL=marks.is_trained(targets_BL),
            is_padding_BL=_is_padding(sequences_BX) if segment_token is None else None,
        )


def _is_padding(sequences_BX: Array) -> Array:
    """Says of each input whether it is in the padding at the end. A prompt may have tokens that look like padding."""
    is_text_BX = sequences_BX != marks.PADDING
    return jax.lax.cummax(is_text_BX.astype(jnp.int8), axis=1, reverse=True)[:, :-1] == 0
