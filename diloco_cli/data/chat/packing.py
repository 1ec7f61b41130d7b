"""Tokenizes conversations and packs them, whole, into sequences of one length."""

import bisect
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from diloco_cli.data.chat import marks
from diloco_cli.data.chat.template import template_of
from diloco_cli.data.manifest import Counts
from diloco_cli.data.preparation.encoding import EncodedBatch, count_ids
from diloco_cli.data.readers.pieces import Piece, Span
from diloco_cli.data.tokenizer import Ids, Tokenizer
from diloco_cli.spec.data import ConversationData, PreferenceData

_LENGTH_STEP = 128  # tokens; attention kernels want a multiple of it


class ConversationEncoder:
    """Encodes conversations into packed sequences of seq_len + 1 marked ids.

    Any thread may encode. Each batch is packed by itself, so that preparing can go on from any batch.
    """

    dtype = "<u4"

    def __init__(self, tokenizer: Tokenizer, data: ConversationData, seq_len: int) -> None:
        self.tokenizer = tokenizer
        self.seq_len = seq_len
        self._template = template_of(tokenizer)
        self._added_ids = list(tokenizer.added_tokens)
        self._cuts_long_ones = data.too_long != "drop"
        too_long = "cut" if self._cuts_long_ones else "drop"
        self.settings = [str(seq_len), too_long, str(tokenizer.chat_template), str(tokenizer.named_tokens)]
        if data.encoder_version > 1:
            self.settings.append(f"version {data.encoder_version}")
        if isinstance(data, PreferenceData):
            self.settings.append(f"pairs {data.strings} {tokenizer.adds_start} {tokenizer.declared_end}")

    def encode(self, batch: Sequence[Piece]) -> EncodedBatch:
        """Packs a batch of conversations.

        One that is too long is cut or dropped, by data.too_long. One that has nothing left to train on is dropped.
        """
        if not batch:
            return EncodedBatch(np.empty(0, self.dtype), Counts())

        length = self.seq_len + 1
        cut = 0
        dropped = 0
        kept: list[Ids] = []
        needed_lengths = Counter[int]()
        encodings = iter(self._template.encode([example.text for piece in batch for example in piece.examples]))
        for piece in batch:
            examples = [marked_ids(next(encodings), example.trained) for example in piece.examples]
            longest = sum(map(len, examples)) if piece.is_pair else max(map(len, examples))
            if longest > length:
                needed_lengths[math.ceil((longest - 1) / _LENGTH_STEP) * _LENGTH_STEP] += 1
                examples = self._cut_pair(*examples) if piece.is_pair else self._cut(examples)
                if not examples:
                    dropped += 1
                    continue
                cut += 1
            if piece.is_pair:
                kept.append(_joined(*examples))
            else:
                kept += examples

        sequences = pack(kept, length)
        ids = marks.ids_of(np.concatenate([np.empty(0, self.dtype), *kept]))  # it may be that nothing is kept
        markers = [self.tokenizer.start, *self._template.stop_tokens]
        counts = count_ids(self.tokenizer, batch, ids, markers) + Counts(
            cut_conversations=cut,
            dropped_conversations=dropped,
            trained_tokens=int(marks.count_targets(sequences).sum()),
            padding_tokens=sequences.size - len(ids),
            needed_lengths=needed_lengths,
            added_tokens=Counter(ids[np.isin(ids, self._added_ids)].tolist()),
        )
        return EncodedBatch(sequences.ravel(), counts)

    def _cut(self, examples: Sequence[Ids]) -> list[Ids]:
        """Returns what is kept of a conversation that is too long."""
        if not self._cuts_long_ones:
            return []
        beginnings = (marked[: self.seq_len + 1] for marked in examples)
        return [marked for marked in beginnings if marks.count_targets(marked)]

    def _cut_pair(self, chosen: Ids, rejected: Ids) -> list[Ids]:
        """Returns what is kept of a pair that is too long. Each side gets half, or what the other one leaves."""
        length = self.seq_len + 1
        chosen = chosen[: max(length // 2, length - len(rejected))]
        rejected = rejected[: length - len(chosen)]
        sides = self._cut([chosen, rejected])
        shared = min(len(chosen), len(rejected))
        is_still_a_pair = len(sides) == 2 and not np.array_equal(chosen[:shared], rejected[:shared])
        return sides if is_still_a_pair else []


def _joined(chosen: Ids, rejected: Ids) -> Ids:
    """Returns the two sides as one conversation, so that they are packed and held out together."""
    pair = np.concatenate([chosen, rejected])
    pair[len(chosen)] ^= marks.FIRST | marks.REJECTED
    return pair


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


def marked_ids(encoding: Any, trained: Sequence[Span]) -> Ids:
    """Returns an example's ids with their marks. A token is trained on if any of its characters is in `trained`."""
    marked = np.array(encoding.ids, np.uint32) | np.uint32(marks.UNTRAINED)
    tokens = range(len(marked))
    for start, end in trained:
        first = bisect.bisect_right(tokens, start, key=lambda token: encoding.token_to_chars(token)[1])
        beyond = bisect.bisect_left(tokens, end, first, key=lambda token: encoding.token_to_chars(token)[0])
        marked[first:beyond] = marks.ids_of(marked[first:beyond])
    marked[:1] |= marks.FIRST | marks.UNTRAINED
    return marked
