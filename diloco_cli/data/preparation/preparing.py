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
# Reading runs ahead of encoding, so these fields of `Counts` are kept apart from those that reading counts.
_COUNTED_BY_ENCODERS = (
    "dropped_characters",
    "unknown_tokens",
    "highest_id",
    "documents_with_spelled_tokens",
    "cut_conversations",
    "dropped_conversations",
    "trained_tokens",
    "padding_tokens",
)
_TALLIED_BY_ENCODERS = "needed_lengths", "added_tokens"


class BatchStart(msgspec.Struct, frozen=True):
    """The part and the piece at which a batch begins, and the counts of all that was read before it."""

    part: int = 0
    piece: int = 0
    counts: Counts = msgspec.field(default_factory=Counts)


class ResumePoint(msgspec.Struct, frozen=True):
    """Where an interrupted preparation goes on. It is stored each time a shard is full."""

    recipe: str
    shards: list[Shard] = msgspec.field(default_factory=list)
    place: BatchStart = msgspec.field(default_factory=BatchStart)
    written: int = 0  # tokens of the batch at that place which are in the shards


class PreparationProgress(NamedTuple):
    part: int
    characters: int
    tokens: int


def recipe(source: TextSource, encoder: Encoder) -> str:
    """Returns a digest of all that decides the source's tokens, so that equal recipes give equal tokens."""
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
    """Tokenizes the source into the folder, and returns the manifest.

    It does nothing if the folder holds this data already, and never replaces other data. If `check` refuses new tokens,
    the folder stays unfinished, so that nothing can train on it.
    """
    wanted_recipe = recipe(source, encoder)
    try:
        lock = contextlib.nullcontext() if is_url(folder) else waiting_for(Path(folder, ".lock"))
        with lock:
            manifest = shards.read_manifest(folder)
            if manifest:
                if manifest.recipe != wanted_recipe:
                    raise InputError(f"{folder} holds other prepared data, from {manifest.source}. Use another folder.")
                check(manifest)
            else:
                start = _resume_point(folder, wanted_recipe)
                privacy.protect(folder, source)  # before any token is in it
                manifest = _Preparation(source, encoder, folder, start, shard_tokens).run(report, check)
            privacy.protect(folder, source)
            return manifest
    except OSError as error:
        raise StorageError(folder, error) from None


class _Preparation:
    """One attempt to tokenize a source, from a resume point to the manifest."""

    def __init__(
        self, source: TextSource, encoder: Encoder, folder: str, start: ResumePoint, shard_tokens: int
    ) -> None:
        self._source = source
        self._encoder = encoder
        self._folder = location_of(folder)
        self._start = start
        self._writer = ShardWriter(folder, encoder.dtype, start.shards, shard_tokens)
        self._counts = replace(start.place.counts)  # a copy, which reading adds to

    def run(
        self, report: Callable[[PreparationProgress], None], check: Callable[[TokenManifest], None]
    ) -> TokenManifest:
        """Writes the shards and then, if `check` accepts them, the tokenizer and the manifest."""
        tokens, counts = self._write_shards(report)
        if not tokens:
            raise self._no_tokens_error(counts)

        tokenizer = self._encoder.tokenizer
        manifest = TokenManifest(
            fingerprint=shards.fingerprint(tokenizer.fingerprint, self._writer.shards),
            source=self._source.name,
            recipe=self._start.recipe,
            tokenizer=tokenizer.name,
            tokenizer_fingerprint=tokenizer.fingerprint,
            dtype=self._encoder.dtype,
            tokens=tokens,
            seq_len=self._encoder.seq_len,
            counts=counts,
            shards=self._writer.shards,
        )
        check(manifest)

        for name, content in tokenizer.as_files().items():
            (self._folder / name).write(content)
        (self._folder / shards.MANIFEST).write(msgspec.json.format(msgspec.json.encode(manifest)))
        (self._folder / RESUME_POINT).remove()
        return manifest

    def _write_shards(self, report: Callable[[PreparationProgress], None]) -> tuple[int, Counts]:
        """Writes the rest of the source. Returns the number of tokens and the counts of the whole source."""
        tokens = sum(shard.tokens for shard in self._writer.shards)
        already_written = self._start.written  # of the first batch, by an earlier attempt
        encoder_counts = Counter({key: getattr(self._counts, key) for key in _COUNTED_BY_ENCODERS})
        tallies = {key: Counter(getattr(self._counts, key)) for key in _TALLIED_BY_ENCODERS}

        def with_encoders_counts(counts: Counts) -> Counts:
            return replace(counts, **encoder_counts, **{key: dict(tally) for key, tally in tallies.items()})

        try:
            for place, batch in self._tokenized():
                self._write(replace(place, counts=with_encoders_counts(place.counts)), batch.ids, already_written)

                tokens += len(batch.ids) - already_written
                already_written = 0
                for key, tally in batch.tallies.items():
                    tallies[key].update(tally)
                encoder_counts.update(batch.counts)
                encoder_counts["highest_id"] = max(encoder_counts["highest_id"], batch.highest_id)
                report(PreparationProgress(place.part, self._counts.characters, tokens))
            self._writer.finish_shard()
        finally:
            self._writer.abandon()
        return tokens, replace(with_encoders_counts(self._counts), files=len(self._source.parts))

    def _no_tokens_error(self, counts: Counts) -> InputError:
        if counts.dropped_conversations:
            return InputError(
                f"All {counts.dropped_conversations:,} conversations of {self._source.name} are too long for "
                f"train.seq_len={self._encoder.seq_len}. {losses.lengths_that_fit(counts)}"
            )
        problem = f"{self._source.name} holds no text. Empty documents: {counts.empty_documents:,}."
        if counts.unwanted_conversations:
            problem += f" Marked as not to be trained on: {counts.unwanted_conversations:,}."
        return InputError(problem, *counts.warnings)

    def _write(self, place: BatchStart, ids: Ids, written: int) -> None:
        """Writes a batch's ids after the first `written`, and stores a resume point whenever a shard is full."""
        writer = self._writer
        while len(fitting := ids[written : written + writer.room]):
            writer.write(fitting)
            written += len(fitting)
            if not writer.room:
                writer.finish_shard()
                reached = ResumePoint(self._start.recipe, writer.shards, place, written)
                (self._folder / RESUME_POINT).write(msgspec.json.encode(reached))

    def _tokenized(self) -> Iterator[tuple[BatchStart, EncodedBatch]]:
        """Yields the encoded batches in order, each with its start. Threads encode the next ones meanwhile."""
        pending: deque[tuple[BatchStart, Future[EncodedBatch]]] = deque()
        with ThreadPoolExecutor(_BATCHES_IN_FLIGHT, "tokenize") as threads:
            for place, batch in self._batches():
                pending.append((place, threads.submit(self._encoder.encode, batch)))
                if len(pending) > _BATCHES_IN_FLIGHT:
                    oldest_place, encoding = pending.popleft()
                    yield oldest_place, encoding.result()
            for place, encoding in pending:
                yield place, encoding.result()

    def _batches(self) -> Iterator[tuple[BatchStart, list[Piece]]]:
        """Yields the pieces in batches, each with its start. From a given start, they are always cut alike."""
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
        """Adds a piece to the counts.

        Their values are replaced and never changed in place, since the start of each batch keeps a shallow copy.
        """
        counts = self._counts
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
        """Yields each piece from the resume point on, after the index of its part and its own index in that part.

        After a bad file, the beginnings of the others are still checked, so that one message has all the problems.
        """
        start = self._start.place
        problems = Problems()
        for index, part in itertools.islice(enumerate(self._source.parts), start.part, None):
            with problems.noting():
                first_piece = start.piece if index == start.part else 0
                numbered = itertools.islice(enumerate(part.read()), first_piece, None)
                if problems:
                    next(numbered, None)  # only to see whether this file has a problem too
                else:
                    yield from ((index, number, piece) for number, piece in numbered)
            if len(problems) >= _MAX_PROBLEMS:
                break
        refuse(problems)


def _resume_point(folder: str, wanted_recipe: str) -> ResumePoint:
    """Returns where to go on in a folder that has no manifest.

    An attempt at other data is removed and begun again. A folder that has anything else in it is refused.
    """
    file = location_of(folder) / RESUME_POINT
    content = file.read()
    if content is not None:
        try:
            found = msgspec.json.decode(content, type=ResumePoint)
            if found.recipe == wanted_recipe:
                return found
        except msgspec.DecodeError as error:
            raise InputError(f"{file} is damaged: {error}. Remove its folder.") from None
        for name in file.parent.entries():
            if name.endswith((".tokens", ".crc")):
                (file.parent / name).remove()
    elif files.expand(folder):
        raise InputError(f"{folder} is not empty. Use another folder.")
    file.write(msgspec.json.encode(ResumePoint(wanted_recipe)))
    return ResumePoint(wanted_recipe)
