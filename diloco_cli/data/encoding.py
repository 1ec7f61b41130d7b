"""From pieces of documents to the ids that are stored, with the tokens that mark each document."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from diloco_cli.data.readers.pieces import Piece
from diloco_cli.data.tokenizer import Ids, Tokenizer
from diloco_cli.spec.data import CachedData, Untokenized


class EncodedBatch(NamedTuple):
    ids: Ids
    dropped_characters: int
    unknown_tokens: int


class DocumentEncoder:
    """Any thread may encode."""

    def __init__(self, tokenizer: Tokenizer, data: CachedData) -> None:
        self.tokenizer = self._encoding = tokenizer
        self._end, size = None, tokenizer.full_size
        self.settings: list[str] = []  # in which its tokens differ from those of the tokenizer alone
        if isinstance(data, Untokenized):
            if (end := tokenizer.end_token(data.end_token)) is not None:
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
        unknown = None if self.tokenizer.unknown in (self.tokenizer.start, self._end) else self.tokenizer.unknown
        unknown_tokens = 0 if unknown is None else int(np.count_nonzero(ids == unknown))
        return EncodedBatch(ids, self._count_dropped("".join(piece.text for piece in batch)), unknown_tokens)

    def _count_dropped(self, text: str) -> int:
        present = np.flatnonzero(np.bincount(np.frombuffer(text.encode("utf-32-le"), "<u4")))
        dropped = self._encoding.dropped(map(chr, present.tolist()))
        return sum(count for character, count in Counter(text).items() if character in dropped) if dropped else 0
