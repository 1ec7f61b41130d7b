"""The checksum that proves an island's anchor to have the same bits as the syncer's copy."""

import jax.numpy as jnp
from jax import Array
from jax.lax import bitcast_convert_type

CHECKSUM_MIXER = 0x85EBCA6B  # odd, so that no two values mix to the same bits


def checksum(values_RW: Array, offset: int | Array) -> Array:
    """Returns the checksum of the rows that start at value `offset` of a fragment.

    It is a wrapping sum of one term per value, so the checksums of a fragment's parts add up to that of the
    whole, however it is tiled or sharded. Zero padding adds nothing.
    """
    rows, width = values_RW.shape
    row = jnp.arange(rows, dtype=jnp.uint32)
    column = jnp.arange(width, dtype=jnp.uint32)
    position_RW = jnp.uint32(offset) + row[:, None] * jnp.uint32(width) + column
    bits_RW = bitcast_convert_type(values_RW, jnp.uint32)
    # The bits are mixed, because two flipped sign bits would otherwise cancel.
    mixed_RW = (bits_RW ^ (bits_RW >> 16)) * jnp.uint32(CHECKSUM_MIXER)
    return jnp.sum((mixed_RW ^ (mixed_RW >> 13)) * (2 * position_RW + 1), dtype=jnp.uint32)
