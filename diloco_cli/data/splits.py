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
_FIRST_SCAN_TOKENS = 4096
_MAX_SCAN_TOKENS = 2**20

Tokens = NDArray[np.int32]
Span = tuple[int, int]  # the place of its first token, and the place after its last


class TokenStream(Protocol):
    tokens: int

    def read(self, start: int, count: int) -> Ids: ...


class Sequences(NamedTuple):
    """A lazy list of `size` sequences. `at` reads the one with a given index."""

    size: int
    at: Callable[[int], Tokens]

    def spread(self, wanted: int) -> list[Tokens]:
        """Returns `wanted` evenly spaced sequences, or all of them if there are fewer."""
        count = min(self.size, wanted)
        return [self.at(number * self.size // count) for number in range(count)]


class Split(NamedTuple):
    training: Sequences
    held_out: Sequences
    description: str
    held_out_spans: Callable[[], list[Span]] = list  # lazy, since there may be many, and islands have no use for them


def sequences_of(stream: TokenStream, seq_len: int, is_packed: bool = False) -> Sequences:
    """Cuts a whole stream into sequences of seq_len + 1 tokens. Unless packed, neighbours share one token."""
    stride = seq_len + 1 if is_packed else seq_len
    size = max(0, stream.tokens - seq_len - 1 + stride) // stride
    return Sequences(size, lambda index: stream.read(index * stride, seq_len + 1).astype(np.int32))


def by_sequences(stream: TokenStream, seq_len: int, share: float, is_packed: bool = False) -> Split:
    """Holds out about `share` of the stream's sequences, in evenly spaced runs.

    The sequences are taken in groups of equal size. A group's first ones are trained on, and the rest are held out.
    """
    whole = sequences_of(stream, seq_len, is_packed)
    wanted = max(1, round(whole.size * share))
    held_out_per_group = 1 if is_packed else min(wanted, max(1, _HELD_OUT_RUN // seq_len))
    wanted_groups = wanted // held_out_per_group
    group_size = max(held_out_per_group + 1, whole.size // wanted_groups)
    trained_per_group = group_size - held_out_per_group
    full_groups, leftover = divmod(whole.size, group_size)
    held_out_count = full_groups * held_out_per_group + max(0, leftover - trained_per_group)

    def training_at(number: int) -> Tokens:
        group, offset = divmod(number, trained_per_group)
        return whole.at(group * group_size + offset)

    def held_out_at(number: int) -> Tokens:
        group, offset = divmod(number, held_out_per_group)
        return whole.at(group * group_size + trained_per_group + offset)

    def spans() -> list[Span]:
        stride = seq_len + 1 if is_packed else seq_len
        firsts = range(trained_per_group, whole.size, group_size)
        return [(first * stride, min(first + held_out_per_group, whole.size) * stride) for first in firsts]

    return Split(
        Sequences(whole.size - held_out_count, training_at),
        Sequences(held_out_count, held_out_at),
        f"{held_out_count * seq_len:,} tokens, in evenly spaced sequences",
        spans,
    )


def by_documents(stream: TokenStream, seq_len: int, share: float, start_token: int) -> Split:
    """Holds out about `share` of the stream, in whole documents if it can.

    Which tokens are held out does not depend on `seq_len`.
    """
    spans, are_whole = held_out_spans(stream, share, start_token)
    edges = [0, *itertools.chain(*spans), stream.tokens]
    gaps = [(begin, end) for begin, end in zip(edges[::2], edges[1::2], strict=True) if begin < end]
    marker = None if are_whole else start_token
    training = _Joined(stream, gaps, marker)
    held_out = _Joined(stream, spans, marker)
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
        for document_begin, document_end in _overlapping(documents, begin, end):
            remaining.append((begin, document_begin))
            begin = document_end
        remaining.append((begin, end))
    # A span that begins with a document has its marker. Any other is given one in place of its first token.
    inner = [(begin + 1, end) for begin, end in remaining if begin + 1 < end]
    return _at_least_one(_Joined(stream, inner, start_token), seq_len)


def without_conversations(stream: TokenStream, spans: Sequence[Span], conversations: Sequence[Span]) -> Sequences:
    """Returns the packed sequences of the spans, with no loss on these conversations.

    Each span is one sequence. A sequence that holds nothing but these conversations is left out.
    """

    def has_other_tokens(begin: int, end: int) -> bool:
        covered = sum(last - first for first, last in _overlapping(conversations, begin, end))
        return covered < end - begin

    remaining = [(begin, end) for begin, end in spans if has_other_tokens(begin, end)]

    def at(number: int) -> Tokens:
        begin, end = remaining[number]
        ids = stream.read(begin, end - begin).astype(np.int32)
        for first, last in _overlapping(conversations, begin, end):
            ids[first - begin : last - begin] |= marks.UNTRAINED
        return ids

    return Sequences(len(remaining), at)


def _overlapping(spans: Sequence[Span], begin: int, end: int) -> Sequence[Span]:
    """Returns those of the sorted, disjoint spans that overlap the range from `begin` to `end`."""
    first = bisect.bisect_right(spans, begin, key=lambda span: span[1])
    stop = bisect.bisect_left(spans, end, key=lambda span: span[0])
    return spans[first:stop]


def _at_least_one(stream: TokenStream, seq_len: int) -> Sequences:
    """Cuts the stream into sequences. A stream that is too short for one is repeated to fill it."""
    sequences = sequences_of(stream, seq_len)
    if sequences.size or stream.tokens < 2:
        return sequences
    return Sequences(1, lambda _: np.resize(stream.read(0, stream.tokens), seq_len + 1).astype(np.int32))


def held_out_spans(stream: TokenStream, share: float, start_token: int) -> tuple[list[Span], bool]:
    """Returns evenly spaced spans that make up about `share` of the stream, and whether they are whole documents.

    Whole documents are taken if they come to within half of the share.
    """
    wanted = min(stream.tokens, max(2, round(stream.tokens * share)))
    count = min(_MAX_SPANS, max(1, wanted // _MIN_SPAN_TOKENS))
    # Each place begins a span that lies in the middle of one of `count` equal parts of the stream.
    places = [((stream.tokens - wanted) * (2 * n + 1) // 2 + wanted * n) // count for n in range(count)]

    spans = _whole_documents_near(places, stream, wanted, start_token)
    if sum(end - begin for begin, end in spans) >= wanted / 2:
        return spans, True
    return [(place, place + wanted // count) for place in places], False


def _whole_documents_near(places: Sequence[int], stream: TokenStream, wanted: int, start_token: int) -> list[Span]:
    """Returns at most one span of whole documents for each place, so that together they have about `wanted` tokens."""
    most_tokens = max(1.5 * wanted, min(stream.tokens / 10, _MIN_SPAN_TOKENS))
    spans: list[Span] = []
    taken = 0
    previous_end = 0
    for number, place in enumerate(places, 1):
        due = wanted * number // len(places) - taken
        if due <= 0:  # a long document uses up the turns of the spans after it
            continue
        begin = _next_document(stream, max(place, previous_end), start_token)
        if begin is None or begin == stream.tokens:
            continue
        end = _next_document(stream, begin + due, start_token)
        if end is not None and taken + end - begin <= most_tokens:
            spans.append((begin, end))
            taken += end - begin
            previous_end = end
    return spans


def _next_document(stream: TokenStream, place: int, start_token: int) -> int | None:
    """Returns where the first document from `place` on begins, or else where the stream ends.

    Returns None if that is more than `_MAX_SCAN_TOKENS` away.
    """
    read_size = _FIRST_SCAN_TOKENS
    scan_end = min(place + _MAX_SCAN_TOKENS, stream.tokens)
    while place < scan_end:
        ids = stream.read(place, min(read_size, scan_end - place))
        found = np.flatnonzero(ids == start_token)
        if len(found):
            return place + int(found[0])
        place += len(ids)
        read_size *= 2
    return stream.tokens if place >= stream.tokens else None


class _Joined:
    """Spans of a stream as one stream. A `marker` goes before each, so that attention stops where text is missing."""

    def __init__(self, stream: TokenStream, spans: Sequence[Span], marker: int | None) -> None:
        self._stream = stream
        self._marker = marker
        self._is_marked = [marker is not None and begin > 0 for begin, _ in spans]
        # A marked span begins one token early, and `read` puts the marker in that token's place.
        self._spans = [
            (begin - 1 if is_marked else begin, end)
            for (begin, end), is_marked in zip(spans, self._is_marked, strict=True)
        ]
        self._offsets = [0, *itertools.accumulate(end - begin for begin, end in self._spans)]
        self.tokens = self._offsets[-1]

    def read(self, start: int, count: int) -> Ids:
        index = bisect.bisect_right(self._offsets, start) - 1
        begin, end = self._spans[index]
        skipped = start - self._offsets[index]
        ids = self._stream.read(begin + skipped, min(count, end - begin - skipped))
        if self._is_marked[index] and not skipped:
            ids = np.concatenate([np.array([self._marker], np.uint32), ids[1:]])
        if len(ids) == count:
            return ids
        return np.concatenate([ids, self.read(start + len(ids), count - len(ids))])
