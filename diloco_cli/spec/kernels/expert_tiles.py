"""How a GPU lays out its experts' rows. The kernel and the plan both follow it."""

import math

_ROWS_WORTH_A_COPY = 512  # copying a matrix takes a GPU about as long as multiplying this many rows by it
_ALIGNMENT = 16  # rows, as tensor cores take them


def expert_tiles(choices: int, experts: int) -> tuple[int, int]:
    """Returns the rows of a tile, and how many spare tiles suffice for any load, beside each expert's own.

    Smaller tiles waste fewer rows on padding, but need more copies of the weights.
    """
    share = choices / experts
    tiles_in_a_share = max(1, int(math.sqrt(share / _ROWS_WORTH_A_COPY)))
    rows = _ALIGNMENT * math.ceil(share / tiles_in_a_share / _ALIGNMENT)
    return rows, max(1, choices // rows)
