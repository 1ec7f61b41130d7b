"""Tokenizes conversations and packs them, whole, into sequences of one length."""

import bisect
import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from diloco_cli.data.chat import marks
from diloco_cli.data.chat.template import DATE, Span, template_of, writes_date
from diloco_cli.data.preparation.encoding import EncodedBatch, count_lost_text
from diloco_cli.data.readers.pieces import Piece
from diloco_cli.data.tokenizer import Ids, Tokenizer
from diloco_cli.spec.data import ChatData

_LENGTH_STEP = 128  # tokens; attention kernels want a multiple of it


class ConversationEncoder:
    """Any thread may encode. Each batch is packed by itself, so that preparing can go on from any of them."""

    dtype = "<u4"

    def __init__(self, tokenizer: Tokenizer, data: ChatData, seq_len: int) -> None:
        self.tokenizer = tokenizer
        self.seq_len = seq_len
        self._template = template_of(tokenizer)
        self._cuts = data.too_long != "drop"
        too_long = "cut" if self._cuts else "drop"
        self.settings = [str(seq_len), too_long, str(tokenizer.chat_template), str(tokenizer.named_tokens)]
        if data.is_date_pinned and writes_date(tokenizer):
            self.settings.append(str(DATE))

    def encode(self, batch: Sequence[Piece]) -> EncodedBatch:
        if not batch:
            return EncodedBatch(np.empty(0, self.dtype), 0, {})
        length = self.seq_len + 1
        counts = Counter[str]()
        kept = []
        needed_lengths = Counter[int]()
        for piece, encoding in zip(batch, self._template.encode([piece.text for piece in batch]), strict=True):
            marked = _marked(encoding.ids, encoding.offsets, piece.trained)
            fits = len(marked) <= length
            targets = int(marks.count_targets(marked[:length]))
            if not fits:
                needed_lengths[math.ceil((len(marked) - 1) / _LENGTH_STEP) * _LENGTH_STEP] += 1
            if targets and (fits or self._cuts):
                kept.append(marked[:length])
                counts.update(cut_conversations=int(not fits), trained_tokens=targets)
            else:
                counts["dropped_conversations"] += 1
        packed = pack(kept, length).ravel()
        counts["padding_tokens"] = len(packed) - sum(map(len, kept))
        ids = marks.ids_of(np.concatenate([packed[:0], *kept]))
        lost = count_lost_text(self.tokenizer, batch, ids, [self.tokenizer.start, *self._template.stop_tokens])
        return EncodedBatch(packed, int(ids.max(initial=0)), {**counts, **lost}, needed_lengths)


def pack(conversations: Iterable[Ids], length: int) -> Ids:
    """Best fit: each goes into the fullest sequence that has room. They are not sorted, so sequences are alike."""
    sequences: list[Ids] = []
    by_room: list[tuple[int, int]] = []  # and the sequence's index
    for each in conversations:
        place = bisect.bisect_left(by_room, (len(each), 0))
        if place == len(by_room):
            by_room.append((length, len(sequences)))
            sequences.append(np.full(length, marks.PADDING, np.uint32))
        room, index = by_room.pop(place)
        sequences[index][length - room :][: len(each)] = each
        bisect.insort(by_room, (room - len(each), index))
    return np.array(sequences, np.uint32).reshape(-1, length)


def _marked(ids: Sequence[int], offsets: Sequence[Span], trained: Sequence[Span]) -> Ids:
    """A token is trained on if any of its characters is."""
    (begins, ends) = np.reshape(offsets, (-1, 2)).T
    (starts, stops) = np.transpose(trained)
    is_trained = ((begins[:, None] < stops) & (ends[:, None] > starts)).any(axis=1)
    marked = np.array(ids, np.uint32) | ~is_trained * np.uint32(marks.UNTRAINED)
    marked[:1] |= marks.FIRST | marks.UNTRAINED
    return marked
