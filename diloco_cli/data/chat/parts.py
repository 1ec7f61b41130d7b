"""The parts of a turn, and whether a text has them. A template may trim a part, escape it or indent it."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from diloco_cli.data.chat.turns import END_THINK, THINK, Turn
from diloco_cli.data.readers.records import BadRecord

_WAYS_OUT = {
    "system message": "put its text into the first question",
    "developer message": "give it the role system",
    "ipython message": "give it the role tool",
}
_WORD = re.compile(r"""[^\s"'\\\x00-\x1f]+""")  # what JSON and Python both write as it is


class Part(NamedTuple):
    """Something that a record says, as the texts that have to be written for it."""

    name: str  # as the record calls it
    place: str
    texts: tuple[str, ...]


class LeftOut(BadRecord):
    """Says that a text lacks a part of its record, and what to do about it."""

    def __init__(self, part: Part) -> None:
        way_out = _WAYS_OUT.get(part.name, "take it out of the record")
        super().__init__(
            f"the chat template leaves out the {part.name} of {part.place}. "
            f"Name a template that writes it with data.template, or {way_out}."
        )


def parts_of(turn: Turn) -> list[Part]:
    """Returns the parts of a turn that must reach the text, its reasoning first and its calls in order.

    The reasoning of a turn that is only context is not among them, since most templates drop that by design.
    """
    if turn.role != "assistant":
        return [Part(f"{turn.role} message", turn.place, (turn.content, *_olmo_texts(turn)))]
    leading_reasoning, _, words = turn.content.rpartition(END_THINK)
    parts = []
    if turn.is_trained and (turn.reasoning or leading_reasoning):
        parts.append(Part("reasoning", turn.place, (turn.reasoning, *leading_reasoning.split(THINK))))
    parts.append(Part("content", turn.place, (words, *_olmo_texts(turn))))
    for call in turn.calls:
        function = call["function"]
        parts.append(Part("tool_calls", turn.place, (function["name"], *texts_in(function["arguments"]))))
    return parts


def end_of_turn(parts: Iterable[Part], text: str, start: int, end: int) -> int:
    """Returns the position up to which text[start:end] has to be read to find a turn's parts. It raises LeftOut.

    What follows reasoning is looked for after it, and so is a call after another. The words may stand after the calls.
    """
    furthest = start
    for part in parts:
        ends = _ends_of(part, text, start, end)
        furthest = max(furthest, *ends)
        if part.name == "reasoning":
            start = furthest
        elif part.name == "tool_calls":
            start = ends[0]
    return furthest


def require(parts: Iterable[Part], text: str, start: int, end: int) -> None:
    """Raises LeftOut unless text[start:end] has all the parts. Their order is the template's affair."""
    for part in parts:
        _ends_of(part, text, start, end)


def texts_in(value: Any, with_keys: bool = True) -> Iterator[str]:
    """Yields the strings in nested data. Templates differ in how they spell the other values."""
    match value:
        case str():
            yield value
        case Mapping():
            for key, item in value.items():
                if with_keys:
                    yield key
                yield from texts_in(item, with_keys)
        case list():
            for item in value:
                yield from texts_in(item, with_keys)


def _olmo_texts(turn: Turn) -> Iterable[str]:
    """Returns the tools and calls that OLMo's records hold as text, under keys of their own."""
    if not turn.others:
        return ()
    return texts_in([turn.others.get("functions"), turn.others.get("function_calls")])


def _ends_of(part: Part, text: str, start: int, end: int) -> list[int]:
    ends = [_end_of_text(wanted, text, start, end) for wanted in part.texts]
    if -1 in ends:
        raise LeftOut(part)
    return ends


def _end_of_text(wanted: str, text: str, start: int, end: int) -> int:
    """Returns where `wanted` ends in text[start:end], or else where the last of its words does, or else -1."""
    wanted = wanted.strip()
    position = text.find(wanted, start, end)
    if position >= 0:
        return position + len(wanted)
    furthest = start
    for word in dict.fromkeys(_WORD.findall(wanted)):
        position = text.find(word, start, end)
        if position < 0:
            return -1
        furthest = max(furthest, position + len(word))
    return furthest
