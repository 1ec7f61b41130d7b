"""Arithmetic on counts, which has to stay exact however large they are."""


def ceil_div(dividend: int, divisor: int) -> int:
    """Divides and rounds up, without passing through a float."""
    return -(-dividend // divisor)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple
