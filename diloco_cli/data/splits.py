"""Cuts a stream of tokens into sequences, and divides it into what is trained on and what is held out.

Sequence i of a stream is seq_len + 1 tokens from i * seq_len on: every token is the target of one sequence at most.
Packed sequences hold whole conversations, and do not overlap.
A run's checkpoints and tape name data by its place in the split, so what a function here returns must never change.
"""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from diloco_cli.data.chat import marks
from diloco_cli.data.tokenizer import Ids

_HELD_OUT_RUN = 4096  # tokens, about, that `by_sequences` holds out in a row
_MAX_SPANS = 32
_MIN_SPAN_TOKENS = 1024  # few, since every island looks for their ends when it starts
_MAX_SCAN_TOKENS = 2**20

Tokens = NDArray[np.int32]
Span = tuple[int, int]


class TokenStream(Protocol):
    tokens: int

    def read(self, start: int, count: int) -> Ids: ...


class Sequences(NamedTuple):
    size: int
    at: Callable[[int], Tokens]

    def spread(self, wanted: int) -> list[Tokens]:
        """Evenly spaced ones, or all."""
        count = min(self.size, wanted)
        return [self.at(each * self.size // count) for each in range(count)]


class Split(NamedTuple):
    training: Sequences
    held_out: Sequences
    description: str
    held_out_spans: Callable[[], list[Span]] = list  # not at once, since islands have no use for what may be many


def sequences_of(stream: TokenStream, seq_len: int, is_packed: bool = False) -> Sequences:
    stride = seq_len + is_packed
    size = max(0, stream.tokens - seq_len - 1 + stride) // stride
    return Sequences(size, lambda index: stream.read(index * stride, seq_len + 1).astype(np.int32))


def by_sequences(stream: TokenStream, seq_len: int, share: float, is_packed: bool = False) -> Split:
    """Of every `stride` sequences, the last `run` are held out."""
    whole = sequences_of(stream, seq_len, is_packed)
    wanted = max(1, round(whole.size * share))
    run = 1 if is_packed else min(wanted, max(1, _HELD_OUT_RUN // seq_len))
    stride = max(run + 1, whole.size // (wanted // run))
    kept = stride - run
    held_out = whole.size // stride * run + max(0, whole.size % stride - kept)

    def spans() -> list[Span]:
        length = seq_len + is_packed
        firsts = range(kept, whole.size, stride)
        return [(first * length, min(first + run, whole.size) * length) for first in firsts]

    return Split(
        Sequences(whole.size - held_out, lambda number: whole.at(number // kept * stride + number % kept)),
        Sequences(held_out, lambda number: whole.at(number // run * stride + kept + number % run)),
        f"{held_out * seq_len:,} tokens, in evenly spaced sequences",
        spans,
    )


def by_documents(stream: TokenStream, seq_len: int, share: float, start_token: int) -> Split:
    """Which tokens are held out does not depend on `seq_len`."""
    spans, are_whole = held_out_spans(stream, share, start_token)
    edges = [0, *itertools.chain(*spans), stream.tokens]
    others = [(begin, end) for begin, end in zip(edges[::2], edges[1::2], strict=True) if begin < end]
    training, held_out = (_Joined(stream, each, None if are_whole else start_token) for each in (others, spans))
    unit = "whole documents" if are_whole else "parts of documents, since there are too few whole ones of that size"
    tokens = sum(end - begin for begin, end in spans)
    description = f"{tokens:,} tokens, in {unit}"
    return Split(sequences_of(training, seq_len), _at_least_one(held_out, seq_len), description, lambda: spans)


def without_documents(
    stream: TokenStream, spans: Sequence[Span], documents: Sequence[Span], seq_len: int, start_token: int
) -> Sequences:
    """Returns the sequences of what remains of the spans once these documents are taken out."""
    remaining = []
    for begin, end in spans:
        for first, last in _overlapping(documents, begin, end):
            remaining.append((begin, first))
            begin = last
        remaining.append((begin, end))
    # A span that begins with a document has its marker. Any other is given one in place of its first token.
    inner = [(begin + 1, end) for begin, end in remaining if begin + 1 < end]
    return _at_least_one(_Joined(stream, inner, start_token), seq_len)


def without_conversations(stream: TokenStream, spans: Sequence[Span], conversations: Sequence[Span]) -> Sequences:
    """Returns the packed sequences of the spans, with no loss on these conversations. Each has another one in it."""

    def has_another(begin: int, end: int) -> bool:
        return sum(last - first for first, last in _overlapping(conversations, begin, end)) < end - begin

    remaining = [span for span in spans if has_another(*span)]

    def at(number: int) -> Tokens:
        begin, end = remaining[number]
        ids = stream.read(begin, end - begin).astype(np.int32)
        for first, last in _overlapping(conversations, begin, end):
            ids[first - begin : last - begin] |= marks.UNTRAINED
        return ids

    return Sequences(len(remaining), at)


def _overlapping(spans: Sequence[Span], begin: int, end: int) -> Sequence[Span]:
    first = bisect.bisect_right(spans, begin, key=lambda span: span[1])
    stop = bisect.bisect_left(spans, end, key=lambda span: span[0])
    return spans[first:stop]


def _at_least_one(stream: TokenStream, seq_len: int) -> Sequences:
    """A stream that is too short repeats, to fill one sequence."""
    sequences = sequences_of(stream, seq_len)
    if sequences.size or stream.tokens < 2:
        return sequences
    return Sequences(1, lambda _: np.resize(stream.read(0, stream.tokens), seq_len + 1).astype(np.int32))


def held_out_spans(stream: TokenStream, share: float, start_token: int) -> tuple[list[Span], bool]:
    """Evenly spaced, and whether they are whole documents. Those are taken if they come to within half of the share."""
    wanted = min(stream.tokens, max(2, round(stream.tokens * share)))
    count = min(_MAX_SPANS, max(1, wanted // _MIN_SPAN_TOKENS))
    places = [((stream.tokens - wanted) * (2 * n + 1) // 2 + wanted * n) // count for n in range(count)]
    spans: list[Span] = []
    taken = end = 0
    for number, place in enumerate(places, 1):
        due = wanted * number // count - taken  # a long document uses up the turns of the spans after it
        begin = _next_document(stream, max(place, end), start_token) if due > 0 else None
        if begin is None or begin == stream.tokens:
            continue
        stop = _next_document(stream, begin + due, start_token)
        if stop is not None and taken + stop - begin <= max(1.5 * wanted, min(stream.tokens / 10, _MIN_SPAN_TOKENS)):
            end = stop
            spans.append((begin, end))
            taken += stop - begin
    if taken >= wanted / 2:
        return spans, True
    return [(place, place + wanted // count) for place in places], False


def _next_document(stream: TokenStream, place: int, start_token: int) -> int | None:
    """Where the first begins from `place` on, or the end of the stream. None if that is far away."""
    count = 4096
    last = place + _MAX_SCAN_TOKENS
    while place < min(last, stream.tokens):
        ids = stream.read(place, min(count, last - place, stream.tokens - place))
        found = np.flatnonzero(ids == start_token)
        if len(found):
            return place + int(found[0])
        place = place + len(ids)
        count = 2 * count
    return stream.tokens if place >= stream.tokens else None


class _Joined:
    """Spans of a stream as one stream. A `marker` goes before each, so that attention stops where text is missing."""

    def __init__(self, stream: TokenStream, spans: Sequence[Span], marker: int | None) -> None:
        self._stream = stream
        self._marker = marker
        self._spans = [(begin - 1, end) if marker is not None and begin else (begin, end) for begin, end in spans]
        self._is_marked = [marker is not None and begin > 0 for begin, _ in spans]
        self._offsets = [0, *itertools.accumulate(end - begin for begin, end in self._spans)]
        self.tokens = self._offsets[-1]

    def read(self, start: int, count: int) -> Ids:
        index = bisect.bisect_right(self._offsets, start) - 1
        (begin, end) = self._spans[index]
        skipped = start - self._offsets[index]
        ids = self._stream.read(begin + skipped, min(count, end - begin - skipped))
        if self._is_marked[index] and not skipped:
            ids = np.concatenate([np.array([self._marker], np.uint32), ids[1:]])
        return ids if len(ids) == count else np.concatenate([ids, self.read(start + len(ids), count - len(ids))])
