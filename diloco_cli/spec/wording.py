"""Phrases shared by the messages about a config."""

import difflib
from collections.abc import Iterable


def one_of(choices: Iterable[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def did_you_mean(word: str, candidates: Iterable[str], prefix: str) -> str:
    """A sentence, with a space before it, that offers the closest candidate. Empty if none is close."""
    close = difflib.get_close_matches(word, list(candidates), n=1, cutoff=0.65)
    return f" Did you mean {prefix}{close[0]}?" if close else ""


def divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
