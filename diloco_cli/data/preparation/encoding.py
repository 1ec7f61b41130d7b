"""From pieces of documents to the ids that are stored, with the tokens that mark each document."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from diloco_cli.data.readers.pieces import Piece
from diloco_cli.data.tokenizer import Ids, Tokenizer
from diloco_cli.spec.data import CachedData, Untokenized


class EncodedBatch(NamedTuple):
    ids: Ids  # as they are stored
    highest_id: int
    counts: Mapping[str, int]  # to add to the fields of `Counts` with these names
    needed_lengths: Mapping[int, int] = {}  # to add to that field of `Counts`


class Encoder(Protocol):
    tokenizer: Tokenizer
    settings: list[str]  # in which its tokens differ from those of the tokenizer alone
    dtype: str

    @property
    def seq_len(self) -> int | None:
        """That it packs sequences for. None for a stream, which can be cut to any length."""

    def encode(self, batch: Sequence[Piece]) -> EncodedBatch: ...


class DocumentEncoder:
    """Any thread may encode."""

    seq_len = None

    def __init__(self, tokenizer: Tokenizer, data: CachedData) -> None:
        self.tokenizer = self._encoding = tokenizer
        self._end = None
        size = tokenizer.full_size
        self.settings: list[str] = []
        if isinstance(data, Untokenized):
            end = tokenizer.end_token(data.end_token)
            if end is not None:
                self._end = end
                self.settings.append(f"end={end}")
            if data.parse_special_tokens:
                self._encoding = tokenizer.parsing_special_tokens()
                self.settings.append("parsing")
            else:
                size = max(tokenizer.size, (end or 0) + 1)
                if data.reader_version > 1 and (guarding := tokenizer.guarding_special_tokens()) is not tokenizer:
                    self._encoding = guarding
                    self.settings.append("guarding")
        self.dtype = "<u2" if size <= 2**16 else "<u4"

    def encode(self, batch: Sequence[Piece]) -> EncodedBatch:
        start = np.array([self.tokenizer.start], self.dtype)
        end = np.array([] if self._end is None else [self._end], self.dtype)
        runs: list[Ids] = [start[:0]]
        encoded = self._encoding.encode_pieces([(piece.text, not piece.starts_document) for piece in batch])
        for piece, ids in zip(batch, encoded, strict=True):
            runs += [start] * piece.starts_document + [ids if piece.ids is None else piece.ids]
            runs += [end] * piece.ends_document
        ids = np.concatenate(runs, dtype=self.dtype)
        lost = count_lost_text(self._encoding, batch, ids, markers=(self.tokenizer.start, self._end))
        return EncodedBatch(ids, int(ids.max(initial=0)), lost)


def count_lost_text(
    tokenizer: Tokenizer, batch: Sequence[Piece], ids: Ids, markers: Collection[int | None]
) -> dict[str, int]:
    """Where the token for unknown text is also one of the `markers`, it cannot be counted."""
    text = "".join(piece.text for piece in batch)
    present = np.flatnonzero(np.bincount(np.frombuffer(text.encode("utf-32-le"), "<u4")))
    dropped = tokenizer.dropped(map(chr, present.tolist()))
    can_count = tokenizer.unknown not in (None, *markers)
    return {
        "dropped_characters": sum(n for character, n in Counter(text).items() if character in dropped)
        if dropped
        else 0,
        "unknown_tokens": int(np.count_nonzero(ids == tokenizer.unknown)) if can_count else 0,
    }
