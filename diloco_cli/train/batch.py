"""A batch as a model and an objective see it. Nothing else in `train` knows how sequences are stored.

Shapes: B sequences, L positions, P places for pairs, and X = L + 1 for inputs and targets together.
"""

import functools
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
        starts_BL = marks.begins_segment(inputs_BL) if segment_token is None else inputs_BL == segment_token
        return cls(
            inputs_BL=marks.ids_of(inputs_BL),
            segments_BL=jnp.cumsum(starts_BL, axis=1),
            targets_BL=marks.ids_of(targets_BL),
            is_trained_BL=marks.is_trained(targets_BL),
            is_padding_BL=_is_padding(sequences_BX) if segment_token is None else None,
        )

    @property
    def untrained_tokens(self) -> Array:
        """The number of targets that have no loss."""
        return jnp.sum(~self.is_trained_BL)

    @property
    def is_pair_BP(self) -> Array:
        """Whether each place holds a pair that is trained on."""
        chosen_tokens_BP, rejected_tokens_BP = self.sums_by_side(jnp.ones(self.targets_BL.shape))
        return (chosen_tokens_BP > 0) & (rejected_tokens_BP > 0)

    def sums_by_side(self, values_BL: Array, /) -> tuple[Array, Array]:
        """Returns the sums over the trained tokens of each pair's two sides, which are consecutive segments."""
        places = (values_BL.shape[1] + 1) // 2
        sum_by_segment = jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=2 * places))
        sums = sum_by_segment(jnp.where(self.is_trained_BL, values_BL, 0), self.segments_BL - 1)
        return sums[:, 0::2], sums[:, 1::2]


def _is_padding(sequences_BX: Array) -> Array:
    """Says of each input whether it is in the padding at the end. A prompt may have tokens that look like padding."""
    is_text_BX = sequences_BX != marks.PADDING
    return jax.lax.cummax(is_text_BX.astype(jnp.int8), axis=1, reverse=True)[:, :-1] == 0
