"""Finds the tokens that a pretrained model never learned, such as a base model's markers of turns.

A token that was never a target gets the same push as every other such token, so their rows of the head end up alike.
One that was never an input keeps the row of the embedding that weight decay has left it.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

# SmolLM2-135M's unused tokens have a cosine of over 0.9998 with one another. Its Instruct version has moved those
# of its template to 0.993 or less, and its words are below 0.98.
_ALIKE = 0.995
_VANISHED = 0.05  # of the median length of a row
_BLOCK_ROWS = 8192


def unlearned_tokens(
    embedding_VD: NDArray[np.floating], head_VD: NDArray[np.floating], tokens: Iterable[int]
) -> list[int]:
    """Returns the tokens whose row of the head is like another's, or whose row of either table is near zero."""
    tokens_N = np.array(sorted(tokens), int)
    is_unlearned_N = _largest_cosines(head_VD, tokens_N) > _ALIKE
    for table_VD in embedding_VD, head_VD:
        lengths_V = np.concatenate([np.linalg.norm(block, axis=1) for block in _blocks(table_VD)])
        is_unlearned_N |= lengths_V[tokens_N] < _VANISHED * np.median(lengths_V)
    return tokens_N[is_unlearned_N].tolist()


def _largest_cosines(table_VD: NDArray[np.floating], tokens_N: NDArray[np.int_]) -> NDArray[np.floating]:
    """Returns each token's largest cosine with the row of another token."""
    directions_ND = _directions(table_VD[tokens_N].astype(np.float32))
    cosines_NV = np.concatenate([directions_ND @ _directions(block).T for block in _blocks(table_VD)], axis=1)
    cosines_NV[np.arange(len(tokens_N)), tokens_N] = -1
    return cosines_NV.max(axis=1)


def _directions(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), np.finfo(np.float32).tiny)


def _blocks(table_VD: NDArray[np.floating]) -> Iterable[NDArray[np.float32]]:
    return (table_VD[row : row + _BLOCK_ROWS].astype(np.float32) for row in range(0, len(table_VD), _BLOCK_ROWS))
