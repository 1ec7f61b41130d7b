"""Lists, hints and figures, as messages put them."""

import difflib
from collections.abc import Iterable, Sequence


def one_of(choices: Iterable[object]) -> str:
    """Joins the choices as "a, b or c"."""
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def did_you_mean(word: str, candidates: Iterable[str], prefix: str) -> str:
    """Returns a sentence that offers the closest candidate, with a space before it, or "" if none is close."""
    close = difflib.get_close_matches(word, list(candidates), n=1, cutoff=0.65)
    return f" Did you mean {prefix}{close[0]}?" if close else ""


def count(number: float) -> str:
    """Formats a count, such as 1.5M."""
    for unit, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= unit:
            return f"{number / unit:.1f}{suffix}"
    return f"{number:.0f}"


def size(number: float) -> str:
    """Formats a number of bytes in decimal units, such as 1.5 MB."""
    for unit, suffix in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if number >= unit:
            return f"{number / unit:.1f} {suffix}"
    return f"{number:.0f} B"


def gibibytes(number: float) -> str:
    """Formats a number of bytes in GiB, without naming the unit."""
    return f"{number / 2**30:.2f}"


def span(seconds: float) -> str:
    """Formats a length of time roughly, such as 2.5 hours."""
    for unit, name in ((86400, "days"), (3600, "hours"), (60, "min")):
        if seconds >= 2 * unit:
            return f"{seconds / unit:.1f} {name}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


def duration(seconds: float) -> str:
    """Formats a length of time as a stopwatch does, such as 1:02:03 or 2:03."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{seconds:02d}" if hours else f"{minutes}:{seconds:02d}"


def first_few(names: Sequence[str], shown: int = 3) -> str:
    """Lists the first few of some names, and says how many more there are."""
    listed = ", ".join(names[:shown])
    more = len(names) - shown
    return f"{listed} and {more:,} more" if more > 0 else listed
