"""Finds the held-out documents that are also trained on, because the corpus has them more than once."""

import array
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from diloco_cli.data.chat import marks
from diloco_cli.data.splits import Span, TokenStream

_CHUNK_TOKENS = 2**22
_DIGEST_BYTES = 8


class _DocumentIndex(NamedTuple):
    """The documents of a stream. Each array has one element for each document."""

    begins: NDArray[np.int64]
    ends: NDArray[np.int64]
    digests: NDArray[np.uint64]
    is_held_out: NDArray[np.bool_]  # at least in part
    is_trained: NDArray[np.bool_]  # at least in part


def held_out_copies(sources: Sequence[tuple[TokenStream, Sequence[Span]]], start_token: int | None) -> list[list[Span]]:
    """Returns, for each stream and its held-out spans, the documents there that any stream trains on elsewhere.

    Without a `start_token`, the streams hold packed conversations.
    """
    indexes = [_documents(stream, spans, start_token) for stream, spans in sources]
    trained_digests = np.sort(np.concatenate([documents.digests[documents.is_trained] for documents in indexes]))
    copies = []
    for documents in indexes:
        held_out = np.flatnonzero(documents.is_held_out)
        digests = documents.digests[held_out]
        first_matches = np.searchsorted(trained_digests, digests, "left")
        times_trained = np.searchsorted(trained_digests, digests, "right") - first_matches
        # A document of which only a part is held out is no copy of itself.
        copied = held_out[times_trained > documents.is_trained[held_out]]
        copies.append(list(zip(documents.begins[copied].tolist(), documents.ends[copied].tolist(), strict=True)))
    return copies


def _documents(stream: TokenStream, held_out: Sequence[Span], start_token: int | None) -> _DocumentIndex:
    begins, digests = _begins_and_digests(stream, start_token)
    ends = np.append(begins[1:], stream.tokens)
    held_out_tokens = _tokens_before(ends, held_out) - _tokens_before(begins, held_out)
    return _DocumentIndex(
        begins, ends, digests, is_held_out=held_out_tokens > 0, is_trained=held_out_tokens < ends - begins
    )


def _begins_and_digests(stream: TokenStream, start_token: int | None) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
    """Returns where each document begins, and a digest of its tokens. It reads the stream a chunk at a time."""
    begins = array.array("q", [0])
    digests = bytearray()
    digest = hashlib.sha256()  # of the current document, which may span several chunks
    for offset in range(0, stream.tokens, _CHUNK_TOKENS):
        ids = stream.read(offset, min(_CHUNK_TOKENS, stream.tokens - offset))

        # Fillers are left out of the digests. Padding is no part of a conversation, and the start token is no part
        # of a document, since a stream's first document may lack it.
        if start_token is None:
            starts = np.flatnonzero(marks.is_first(ids))
            fillers = np.flatnonzero(ids == marks.PADDING)
        else:
            starts = fillers = np.flatnonzero(ids == start_token)
        starts = starts[starts + offset > 0]  # the document at 0 is in `begins` already
        begins.extend((starts + offset).tolist())

        content = np.delete(ids, fillers).astype(np.uint32).data
        starts_in_content = starts - np.searchsorted(fillers, starts)
        hashed_until = 0
        for start in starts_in_content.tolist():
            digest.update(content[hashed_until:start])
            digests += digest.digest()[:_DIGEST_BYTES]
            digest = hashlib.sha256()
            hashed_until = start
        digest.update(content[hashed_until:])
    digests += digest.digest()[:_DIGEST_BYTES]
    return np.frombuffer(begins, np.int64), np.frombuffer(digests, np.uint64)


def _tokens_before(places: NDArray[np.int64], spans: Sequence[Span]) -> NDArray[np.int64]:
    """Returns how many tokens of the spans lie before each place."""
    begins, ends = np.array([(0, 0), *spans], np.int64).T
    last_begun = np.searchsorted(begins, places, "right") - 1
    tokens_in_begun_spans = np.cumsum(ends - begins)[last_begun]
    tokens_past_place = np.maximum(0, ends[last_begun] - places)
    return tokens_in_begun_spans - tokens_past_place
