"""Turns pieces of documents into the ids that are stored, with the tokens that mark each document."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from diloco_cli.data.manifest import Counts
from diloco_cli.data.readers.pieces import Piece
from diloco_cli.data.tokenizer import Ids, Tokenizer
from diloco_cli.spec.data import CachedData, Untokenized


class EncodedBatch(NamedTuple):
    ids: Ids  # as they are stored
    counts: Counts  # what only encoding shows, such as the highest id


class Encoder(Protocol):
    """Turns batches of pieces into the ids to store: a stream of documents, or packed conversations."""

    tokenizer: Tokenizer
    settings: list[str]  # whatever makes its tokens differ from those of the tokenizer alone
    dtype: str

    @property
    def seq_len(self) -> int | None:
        """The length that it packs sequences for, or None for a stream, which can be cut to any length."""

    def encode(self, batch: Sequence[Piece]) -> EncodedBatch: ...


class DocumentEncoder:
    """Encodes documents into one stream, each between the start token and any end token. Any thread may encode."""

    seq_len = None

    def __init__(self, tokenizer: Tokenizer, data: CachedData) -> None:
        self.tokenizer = tokenizer
        self._text_tokenizer = tokenizer  # or a copy that treats the spellings of special tokens in another way
        self._end = None
        self._special_spellings: tuple[str, ...] = ()  # those that stay text
        self._may_have_markers = False  # whether a document's own text can give its start and its end
        id_count = tokenizer.full_size
        self.settings: list[str] = []
        if isinstance(data, Untokenized):
            end = tokenizer.end_token(data.end_token)
            if end is not None:
                self._end = end
                self.settings.append(f"end={end}")
            if data.parse_special_tokens:
                self._text_tokenizer = tokenizer.parsing_special_tokens()
                self._may_have_markers = data.encoder_version > 1
                self.settings.append("parsing, with one start" if self._may_have_markers else "parsing")
            else:
                self._special_spellings = tokenizer.special_spellings
                id_count = max(tokenizer.size, (end or 0) + 1)
                if data.reader_version > 1:
                    self._text_tokenizer = tokenizer.guarding_special_tokens()
                if self._text_tokenizer is not tokenizer:
                    self.settings.append("guarding")
        self.dtype = "<u2" if id_count <= 2**16 else "<u4"

    def encode(self, batch: Sequence[Piece]) -> EncodedBatch:
        start = np.array([self.tokenizer.start], self.dtype)
        end = np.array([] if self._end is None else [self._end], self.dtype)
        runs: list[Ids] = [np.empty(0, self.dtype)]  # so that an empty batch can be concatenated too
        encoded = self._text_tokenizer.encode_pieces([(piece.text, not piece.starts_document) for piece in batch])
        for piece, ids in zip(batch, encoded, strict=True):
            has_start = self._may_have_markers and np.array_equal(ids[:1], start)
            has_end = self._may_have_markers and self._has_end(ids)
            if piece.starts_document and not has_start:
                runs.append(start)
            runs.append(ids if piece.ids is None else piece.ids)
            if piece.ends_document and not has_end:
                runs.append(end)
        ids = np.concatenate(runs, dtype=self.dtype)
        counts = count_ids(self._text_tokenizer, batch, ids, markers=(self.tokenizer.start, self._end))
        counts.documents_with_spelled_tokens = sum(
            piece.starts_document and piece.text.startswith(self._special_spellings) for piece in batch
        )
        return EncodedBatch(ids, counts)

    def _has_end(self, ids: Ids) -> bool:
        """Says whether a text ends with the end token, or with that and the newline that templates write after it."""
        last_ids = ids[-2:].tolist()
        if self._end not in last_ids:
            return False
        return last_ids[-1] == self._end or self.tokenizer.decode(last_ids[-1:]).isspace()


def count_ids(tokenizer: Tokenizer, batch: Sequence[Piece], ids: Ids, markers: Collection[int | None]) -> Counts:
    """Finds the highest of a batch's ids, and counts its dropped characters and its tokens for unknown text.

    Where the token for unknown text is also one of the `markers`, it cannot be counted.
    """
    text = "".join(piece.text for piece in batch)
    code_points = np.frombuffer(text.encode("utf-32-le"), "<u4")
    distinct_code_points = np.flatnonzero(np.bincount(code_points))
    dropped = tokenizer.dropped(map(chr, distinct_code_points.tolist()))
    dropped_characters = 0
    if dropped:
        dropped_characters = sum(count for character, count in Counter(text).items() if character in dropped)

    can_count_unknown = tokenizer.unknown is not None and tokenizer.unknown not in markers
    unknown_tokens = int(np.count_nonzero(ids == tokenizer.unknown)) if can_count_unknown else 0
    return Counts(
        dropped_characters=dropped_characters, unknown_tokens=unknown_tokens, highest_id=int(ids.max(initial=0))
    )
