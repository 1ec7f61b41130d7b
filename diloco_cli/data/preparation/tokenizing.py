"""Tokenizes one part of a source into shards. It streams, and goes on where an earlier attempt stopped."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import msgspec
import numpy as np

from diloco_cli.data import sources
from diloco_cli.data.manifest import Counts, Shard
from diloco_cli.data.preparation.encoders import encoder_for, recipe_of
from diloco_cli.data.preparation.encoding import EncodedBatch
from diloco_cli.data.preparation.parts import Part
from diloco_cli.data.readers.pieces import Piece
from diloco_cli.data.shards import SHARD_TOKENS, ShardWriter
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import as_bad_input
from diloco_cli.spec.data import CachedData
from diloco_cli.store.files.location import Location
from diloco_cli.store.paths import location_of

_BATCH_CHARACTERS = 2**20
_BATCHES_IN_FLIGHT = 2  # one is tokenized while the other is read or written


class PartRecord(msgspec.Struct, frozen=True):
    """How far a part has come. It is stored as the part begins, each time a shard is full, and as it ends."""

    recipe: str
    shards: list[Shard] = msgspec.field(default_factory=list)
    is_done: bool = False
    counts: Counts = msgspec.field(default_factory=Counts)  # of all before the batch that it goes on with
    stretch: int = 0  # with `piece`, where that batch begins
    piece: int = 0
    written: int = 0  # tokens of that batch which are in the shards

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)


class _Batch(NamedTuple):
    stretch: int  # with `piece`, where it begins
    piece: int
    pieces: list[Piece]  # those that have something to encode
    counts: Counts  # of all its pieces


class PartTokenizer:
    """Tokenizes any part of a source into the source's folder. It can be pickled for a worker."""

    def __init__(
        self, data: CachedData, tokenizer: Tokenizer, seq_len: int, folder: str, shard_tokens: int = SHARD_TOKENS
    ) -> None:
        self._arguments = data, tokenizer, seq_len, folder, shard_tokens
        self.data = data
        self.folder = folder
        self.encoder = encoder_for(data, tokenizer, seq_len)
        self.read = sources.reader_for(data, tokenizer)
        self._shard_tokens = shard_tokens

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return PartTokenizer, self._arguments

    def stored_record(self, part: Part) -> PartRecord | None:
        """Returns what an earlier attempt has stored of this part, unless its files or the settings were others."""
        with as_bad_input():
            content = self._record_file(part).read()
        try:
            record = msgspec.json.decode(content or b"", type=PartRecord)
        except msgspec.DecodeError:
            return None
        return record if record.recipe == self._recipe(part) else None

    def tokenize(self, part: Part, report: Callable[[int, int], None] = lambda *_: None) -> PartRecord:
        """Writes what is missing of the part. After each batch, it reports the characters and the tokens so far."""
        start = self.stored_record(part) or self._store(part, PartRecord(self._recipe(part)))
        if start.is_done:
            return start
        writer = ShardWriter(self.folder, part.number, self.encoder.dtype, start.shards, self._shard_tokens)
        counts = start.counts
        tokens = start.tokens
        written = start.written
        try:
            for batch, encoded in self._encoded(part, start):
                while written < len(encoded.ids):
                    fitting = encoded.ids[written : written + writer.room]
                    writer.write(fitting)
                    written += len(fitting)
                    tokens += len(fitting)
                    if not writer.room:
                        writer.finish_shard()
                        record = PartRecord(
                            start.recipe,
                            writer.shards,
                            counts=counts,
                            stretch=batch.stretch,
                            piece=batch.piece,
                            written=written,
                        )
                        self._store(part, record)
                written = 0
                counts += batch.counts + encoded.counts
                report(counts.characters, tokens)
            writer.finish_shard()
        finally:
            writer.abandon()
        return self._store(part, PartRecord(start.recipe, writer.shards, is_done=True, counts=counts))

    def _recipe(self, part: Part) -> str:
        return recipe_of(self.encoder, [(*stretch.file, stretch.start, stretch.end) for stretch in part.stretches])

    def _record_file(self, part: Part) -> Location:
        return location_of(self.folder) / f"{part.number:05d}.part"

    def _store(self, part: Part, record: PartRecord) -> PartRecord:
        self._record_file(part).write(msgspec.json.encode(record))
        return record

    def _encoded(self, part: Part, start: PartRecord) -> Iterator[tuple[_Batch, EncodedBatch]]:
        """Yields the batches in order, each with its ids. Threads encode the next ones meanwhile."""
        pending: deque[tuple[_Batch, Future[EncodedBatch]]] = deque()
        with ThreadPoolExecutor(_BATCHES_IN_FLIGHT, "tokenize") as threads:
            for batch in self._batches(part, start):
                pending.append((batch, threads.submit(self.encoder.encode, batch.pieces)))
                if len(pending) > _BATCHES_IN_FLIGHT:
                    oldest, encoding = pending.popleft()
                    yield oldest, encoding.result()
            for batch, encoding in pending:
                yield batch, encoding.result()

    def _batches(self, part: Part, start: PartRecord) -> Iterator[_Batch]:
        """Yields the part's pieces in batches. From a given start, they are always cut alike."""
        batch = _Batch(start.stretch, start.piece, [], Counts())
        for index, stretch in itertools.islice(enumerate(part.stretches), start.stretch, None):
            first_piece = start.piece if index == start.stretch else 0
            for number, piece in itertools.islice(enumerate(self.read(stretch)), first_piece, None):
                if batch.counts.characters >= _BATCH_CHARACTERS:
                    yield batch
                    batch = _Batch(index, number, [], Counts())
                if piece.text or piece.ids is not None:
                    batch.pieces.append(piece)
                self._count(piece, batch.counts)
        yield batch

    def _count(self, piece: Piece, counts: Counts) -> None:
        counts.characters += len(piece.text)
        if piece.starts_document and piece.text:
            counts.documents += 1
        elif piece.starts_document:
            counts.empty_documents += 1
        if piece.is_bad_record:
            counts.bad_records += 1
        if piece.is_unwanted:
            counts.unwanted_conversations += 1
        if piece.is_pair:
            counts.pairs += 1
        elif len(piece.examples) > 1:
            counts.split_conversations += 1
        if piece.ids is not None:
            counts.characters += len(piece.ids) * np.dtype(self.encoder.dtype).itemsize
            counts.documents += int(np.count_nonzero(piece.ids == self.encoder.tokenizer.start))
        if piece.is_misread:
            counts.misread_characters += len(piece.text)
            counts.misreading = counts.misreading or piece.warning
        if piece.format:
            counts.formats[piece.format] = counts.formats.get(piece.format, 0) + 1
        if piece.warning:
            counts.warn(piece.warning)
