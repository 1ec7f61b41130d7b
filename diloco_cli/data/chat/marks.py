"""The three high bits of a stored id, which say what packing knows of the token. Plain text has none of them set.

The functions take NumPy or JAX arrays.
"""

from typing import Any

REJECTED = 1 << 28  # the token begins the second side of a pair, and attention does not look back past it
FIRST = 1 << 29  # the token begins a conversation or a pair, and attention does not look back past it
UNTRAINED = 1 << 30  # there is no loss on predicting the token
PADDING = UNTRAINED


def ids_of(marked: Any) -> Any:
    """Returns the ids without their marks."""
    return marked & (REJECTED - 1)


def is_first(marked: Any) -> Any:
    return marked & FIRST != 0


def begins_segment(marked: Any) -> Any:
    return marked & (FIRST | REJECTED) != 0


def holds_pairs(sequences: Any) -> bool:
    return bool((sequences & REJECTED).any())


def is_trained(marked: Any) -> Any:
    return marked & UNTRAINED == 0


def count_targets(sequences: Any) -> Any:
    """Returns how many tokens of each sequence the loss is on. Nothing predicts a sequence's first token."""
    return is_trained(sequences[..., 1:]).sum(axis=-1)
