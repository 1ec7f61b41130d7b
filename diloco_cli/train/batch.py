"""A batch as a model and an objective see it. Nothing else in `train` knows how sequences are stored.

Shapes: B sequences, L positions, and X = L + 1 for inputs and targets together.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from diloco_cli.data.chat import marks


class Batch(NamedTuple):
    inputs_BL: Array
    segments_BL: Array  # a token attends only to those that have its own number
    targets_BL: Array
    is_trained_BL: Array  # whether the loss is on that target, which it is not for prompts and padding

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
        )
