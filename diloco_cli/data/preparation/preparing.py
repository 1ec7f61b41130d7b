"""Tokenizes a source into shards. It streams, uses every core, and goes on where an earlier attempt stopped."""

import contextlib
import hashlib
import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from diloco_cli.data import files, shards
from diloco_cli.data.preparation import losses, privacy
from diloco_cli.data.preparation.encoding import EncodedBatch, Encoder
from diloco_cli.data.readers.pieces import Piece
from diloco_cli.data.shards import Counts, Shard, ShardWriter, TokenManifest
from diloco_cli.data.sources import TextSource
from diloco_cli.data.tokenizer import Ids
from diloco_cli.errors import InputError, Problems, StorageError, refuse
from diloco_cli.store.files.location import is_url
from diloco_cli.store.files.locks import waiting_for
from diloco_cli.store.paths import location_of

RESUME_POINT = "unfinished.json"

_RECIPE_VERSION = 1  # raise it when the same files and settings come to give other tokens
_BATCH_CHARACTERS = 2**20
_BATCHES_IN_FLIGHT = 2  # one is tokenized while the other is read or written
_MAX_PROBLEMS = 20
_MAX_WARNINGS = 5
# Reading is ahead of encoding, so these are counted apart.
_COUNTED_BY_ENCODERS = (
    *("dropped_characters", "unknown_tokens", "highest_id"),
    *("cut_conversations", "dropped_conversations", "trained_tokens", "padding_tokens"),
)


class BatchStart(msgspec.Struct, frozen=True):
    """Where a batch begins, and all that was read before it."""

    part: int = 0
    piece: int = 0
    counts: Counts = msgspec.field(default_factory=Counts)


class ResumePoint(msgspec.Struct, frozen=True):
    recipe: str
    shards: list[Shard] = msgspec.field(default_factory=list)
    place: BatchStart = msgspec.field(default_factory=BatchStart)
    written: int = 0  # tokens of the batch at that place which are in the shards


class PreparationProgress(NamedTuple):
    part: int
    characters: int
    tokens: int


def recipe(source: TextSource, encoder: Encoder) -> str:
    """Equal recipes give equal tokens."""
    parts = [(part.name, part.size, part.version) for part in source.parts]
    described = _RECIPE_VERSION, encoder.tokenizer.fingerprint, parts, *encoder.settings
    return hashlib.sha256(repr(described).encode()).hexdigest()[:16]


def prepare(
    source: TextSource,
    encoder: Encoder,
    folder: str,
    report: Callable[[PreparationProgress], None] = lambda _: None,
    shard_tokens: int = shards.SHARD_TOKENS,
    check: Callable[[TokenManifest], None] = lambda _: None,
) -> TokenManifest:
    """Does nothing if the folder holds this data already, and never replaces other data.

    If `check` refuses new tokens, the folder stays unfinished, so that nothing can train on it.
    """
    wanted = recipe(source, encoder)
    try:
        with contextlib.nullcontext() if is_url(folder) else waiting_for(Path(folder, ".lock")):
            manifest = shards.read_manifest(folder)
            if manifest:
                if manifest.recipe != wanted:
                    raise InputError(f"{folder} holds other prepared data, from {manifest.source}. Use another folder.")
                check(manifest)
            else:
                start = _resume_point(folder, wanted)
                privacy.protect(folder, source)  # before any token is in it
                manifest = _Preparation(source, encoder, folder, start, shard_tokens).run(report, check)
            privacy.protect(folder, source)
            return manifest
    except OSError as error:
        raise StorageError(folder, error) from None


class _Preparation:
    def __init__(
        self, source: TextSource, encoder: Encoder, folder: str, start: ResumePoint, shard_tokens: int
    ) -> None:
        self._source = source
        self._encoder = encoder
        self._folder = location_of(folder)
        self._start = start
        self._writer = ShardWriter(folder, encoder.dtype, start.shards, shard_tokens)
        self._counts = replace(start.place.counts)

    def run(
        self, report: Callable[[PreparationProgress], None], check: Callable[[TokenManifest], None]
    ) -> TokenManifest:
        writer = self._writer
        skipped = self._start.written
        tokenizer = self._encoder.tokenizer
        tokens = sum(shard.tokens for shard in writer.shards)
        encoded = Counter({key: getattr(self._counts, key) for key in _COUNTED_BY_ENCODERS})
        lengths = Counter(self._counts.needed_lengths)
        try:
            for place, (ids, highest_id, added, added_lengths) in self._tokenized():
                before = replace(place.counts, needed_lengths=dict(lengths), **encoded)
                self._write(replace(place, counts=before), ids, skipped)
                lengths.update(added_lengths)
                tokens = tokens + len(ids) - skipped
                skipped = 0
                encoded.update(added)
                encoded["highest_id"] = max(encoded["highest_id"], highest_id)
                report(PreparationProgress(place.part, self._counts.characters, tokens))
            writer.finish_shard()
        finally:
            writer.abandon()
        counts = replace(self._counts, files=len(self._source.parts), needed_lengths=dict(lengths), **encoded)
        if not tokens and counts.dropped_conversations:
            raise InputError(
                f"All {counts.dropped_conversations:,} conversations of {self._source.name} are too long for "
                f"train.seq_len={self._encoder.seq_len}. {losses.lengths_that_fit(counts)}"
            )
        if not tokens:
            empty = f"{self._source.name} holds no text. Empty documents: {counts.empty_documents:,}."
            raise InputError(empty, *counts.warnings)
        manifest = TokenManifest(
            fingerprint=shards.fingerprint(tokenizer.fingerprint, writer.shards),
            source=self._source.name,
            recipe=self._start.recipe,
            tokenizer=tokenizer.name,
            tokenizer_fingerprint=tokenizer.fingerprint,
            dtype=self._encoder.dtype,
            tokens=tokens,
            seq_len=self._encoder.seq_len,
            counts=counts,
            shards=writer.shards,
        )
        check(manifest)
        for name, content in tokenizer.as_files().items():
            (self._folder / name).write(content)
        (self._folder / shards.MANIFEST).write(msgspec.json.format(msgspec.json.encode(manifest)))
        (self._folder / RESUME_POINT).remove()
        return manifest

    def _write(self, place: BatchStart, ids: Ids, written: int) -> None:
        writer = self._writer
        while len(part := ids[written : written + writer.room]):
            writer.write(part)
            written += len(part)
            if not writer.room:
                writer.finish_shard()
                reached = ResumePoint(self._start.recipe, writer.shards, place, written)
                (self._folder / RESUME_POINT).write(msgspec.json.encode(reached))

    def _tokenized(self) -> Iterator[tuple[BatchStart, EncodedBatch]]:
        pending: deque[tuple[BatchStart, Future[EncodedBatch]]] = deque()
        with ThreadPoolExecutor(_BATCHES_IN_FLIGHT, "tokenize") as threads:
            for place, batch in self._batches():
                pending.append((place, threads.submit(self._encoder.encode, batch)))
                if len(pending) > _BATCHES_IN_FLIGHT:
                    yield pending[0][0], pending.popleft()[1].result()
            yield from ((place, encoded.result()) for place, encoded in pending)

    def _batches(self) -> Iterator[tuple[BatchStart, list[Piece]]]:
        """From a given place, they are always cut alike."""
        counts = self._counts
        place = self._start.place
        batch: list[Piece] = []
        for part, number, piece in self._pieces():
            if counts.characters - place.counts.characters >= _BATCH_CHARACTERS:
                yield place, batch
                place = BatchStart(part, number, replace(counts))
                batch = []
            if piece.text or piece.ids is not None:
                batch.append(piece)
            self._count(piece)
        yield place, batch

    def _count(self, piece: Piece) -> None:
        """Values are replaced and never changed, since the start of each batch keeps a shallow copy."""
        counts = self._counts
        counts.characters += len(piece.text)
        counts.documents += piece.starts_document and bool(piece.text)
        counts.empty_documents += piece.starts_document and not piece.text
        counts.bad_records += piece.is_bad_record
        if piece.ids is not None:
            counts.characters += len(piece.ids) * np.dtype(self._encoder.dtype).itemsize
            counts.documents += int(np.count_nonzero(piece.ids == self._encoder.tokenizer.start))
        if piece.is_misread:
            counts.misread_characters += len(piece.text)
            counts.misreading = counts.misreading or piece.warning
        if piece.format:
            counts.formats = counts.formats | {piece.format: counts.formats.get(piece.format, 0) + 1}
        if piece.warning and len(counts.warnings) < _MAX_WARNINGS:
            counts.warnings += (piece.warning,)
        elif piece.warning:
            counts.more_warnings += 1

    def _pieces(self) -> Iterator[tuple[int, int, Piece]]:
        """After a bad file, the beginnings of the others are still checked, so that one message has them all."""
        start = self._start.place
        problems = Problems()
        for index, part in itertools.islice(enumerate(self._source.parts), start.part, None):
            with problems.noting():
                numbered = itertools.islice(enumerate(part.read()), start.piece if index == start.part else 0, None)
                if problems:
                    next(numbered, None)
                else:
                    yield from ((index, number, piece) for number, piece in numbered)
            if len(problems) >= _MAX_PROBLEMS:
                break
        refuse(problems)


def _resume_point(folder: str, wanted: str) -> ResumePoint:
    """An attempt at other data is begun again. A folder that has anything else in it is refused."""
    file = location_of(folder) / RESUME_POINT
    content = file.read()
    if content is not None:
        try:
            found = msgspec.json.decode(content, type=ResumePoint)
            if found.recipe == wanted:
                return found
        except msgspec.DecodeError as error:
            raise InputError(f"{file} is damaged: {error}. Remove its folder.") from None
        for name in file.parent.entries():
            if name.endswith((".tokens", ".crc")):
                (file.parent / name).remove()
    elif files.expand(folder):
        raise InputError(f"{folder} is not empty. Use another folder.")
    file.write(msgspec.json.encode(ResumePoint(wanted)))
    return ResumePoint(wanted)
