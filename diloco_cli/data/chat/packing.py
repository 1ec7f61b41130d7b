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
    """Encodes conversations into packed sequences of seq_len + 1 marked ids.

    Any thread may encode. Each batch is packed by itself, so that preparing can go on from any batch.
    """

    dtype = "<u4"

    def __init__(self, tokenizer: Tokenizer, data: ChatData, seq_len: int) -> None:
        self.tokenizer = tokenizer
        self.seq_len = seq_len
        self._template = template_of(tokenizer)
        self._cuts_long_ones = data.too_long != "drop"
        too_long = "cut" if self._cuts_long_ones else "drop"
        self.settings = [str(seq_len), too_long, str(tokenizer.chat_template), str(tokenizer.named_tokens)]
        if data.is_date_pinned and writes_date(tokenizer):
            self.settings.append(str(DATE))

    def encode(self, batch: Sequence[Piece]) -> EncodedBatch:
        """Packs a batch of conversations.

        One that is too long is cut or dropped, by data.too_long. One that has nothing left to train on is dropped.
        """
        if not batch:
            return EncodedBatch(np.empty(0, self.dtype), 0, {})

        length = self.seq_len + 1
        counts = Counter[str]()
        kept = []
        needed_lengths = Counter[int]()
        encodings = self._template.encode([piece.text for piece in batch])
        for piece, encoding in zip(batch, encodings, strict=True):
            marked = _marked(encoding.ids, encoding.offsets, piece.trained)
            fits = len(marked) <= length
            targets = int(marks.count_targets(marked[:length]))
            if not fits:
                needed_seq_len = math.ceil((len(marked) - 1) / _LENGTH_STEP) * _LENGTH_STEP
                needed_lengths[needed_seq_len] += 1
            if targets and (fits or self._cuts_long_ones):
                kept.append(marked[:length])
                counts.update(cut_conversations=int(not fits), trained_tokens=targets)
            else:
                counts["dropped_conversations"] += 1

        packed = pack(kept, length).ravel()
        counts["padding_tokens"] = len(packed) - sum(map(len, kept))
        ids = marks.ids_of(np.concatenate([packed[:0], *kept]))  # the empty array allows for nothing being kept
        markers = [self.tokenizer.start, *self._template.stop_tokens]
        lost = count_lost_text(self.tokenizer, batch, ids, markers)
        return EncodedBatch(packed, int(ids.max(initial=0)), {**counts, **lost}, needed_lengths)


def pack(conversations: Iterable[Ids], length: int) -> Ids:
    """Packs the conversations into padded rows of `length` ids. Each goes into the fullest row that has room for it.

    They are not sorted by length first, so that the rows are alike.
    """
    sequences: list[Ids] = []
    by_room: list[tuple[int, int]] = []  # each sequence's room and index, sorted
    for conversation in conversations:
        place = bisect.bisect_left(by_room, (len(conversation), 0))
        if place == len(by_room):  # no sequence has room
            by_room.append((length, len(sequences)))
            sequences.append(np.full(length, marks.PADDING, np.uint32))
        room, index = by_room.pop(place)
        start = length - room
        sequences[index][start : start + len(conversation)] = conversation
        bisect.insort(by_room, (room - len(conversation), index))
    return np.array(sequences, np.uint32).reshape(-1, length)


def _marked(ids: Sequence[int], offsets: Sequence[Span], trained: Sequence[Span]) -> Ids:
    """Returns a conversation's ids with their marks. A token is trained on if any of its characters is.

    `offsets` has the span of characters of each token, and `trained` the spans that the loss is on.
    """
    token_begins, token_ends = np.reshape(offsets, (-1, 2)).T
    trained_begins, trained_ends = np.transpose(trained)
    overlaps = (token_begins[:, None] < trained_ends) & (token_ends[:, None] > trained_begins)
    is_trained = overlaps.any(axis=1)

    marked = np.array(ids, np.uint32)
    marked[~is_trained] |= marks.UNTRAINED
    marked[:1] |= marks.FIRST | marks.UNTRAINED
    return marked
