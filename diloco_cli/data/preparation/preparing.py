"""Makes a source's folder of tokens: it has the missing parts tokenized, and then writes the manifest."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from diloco_cli.data import files
from diloco_cli.data.manifest import (
    UNFINISHED,
    Counts,
    Shard,
    TokenManifest,
    fingerprint,
    read_manifest,
    write_manifest,
)
from diloco_cli.data.preparation import in_place, losses, privacy
from diloco_cli.data.preparation.encoders import recipe_of
from diloco_cli.data.preparation.parts import Part, cut
from diloco_cli.data.preparation.tokenizing import PartRecord, PartTokenizer
from diloco_cli.data.preparation.workers import Workers, on_this_machine
from diloco_cli.data.readers import formats
from diloco_cli.data.readers.stretches import Stretch, with_true_lines
from diloco_cli.data.shards import checksums_name
from diloco_cli.data.sources import TextSource
from diloco_cli.errors import InputError, Problems
from diloco_cli.spec.data import FileData, TokenData
from diloco_cli.store.files.location import as_storage_error, is_url
from diloco_cli.store.files.locks import waiting_for
from diloco_cli.store.paths import location_of

_MAX_PROBLEMS = 20
_MAX_CHECKED_FILES = 200
# What tokenizing leaves in a folder. A file that was being written is hidden, and has a random ending.
WORK_FILE = re.compile(r"\.?\d{5,}(-\d+)?\.(tokens|crc|part)(\.[0-9a-f]+)?")


class Progress(NamedTuple):
    """How far a preparation has come."""

    bytes: int = 0  # of the files; within a part it goes by characters, so a compressed file seems to end early
    characters: int = 0
    tokens: int = 0

    def plus(self, file_bytes: int, characters: int, tokens: int) -> "Progress":
        return Progress(self.bytes + file_bytes, self.characters + characters, self.tokens + tokens)


class Preparation:
    """The work on one source's folder, which other commands may have begun, or may share."""

    def __init__(
        self,
        source: TextSource,
        tokenizer: PartTokenizer,
        workers: Workers = on_this_machine,
        report: Callable[[Progress], None] = lambda _: None,
    ) -> None:
        self._source = source
        self._tokenizer = tokenizer
        self._workers = workers
        self._report = report
        self._data = tokenizer.data
        self._encoder = tokenizer.encoder
        self._folder = location_of(tokenizer.folder)
        self._recipe = recipe_of(self._encoder, source.files)

    def finish(self) -> TokenManifest:
        """Does all that is left to do, and returns the manifest. It never replaces other data.

        If the tokens lose too much of the text, the folder stays unfinished, so that nothing can train on it.
        """
        path = self._folder.path
        lock = contextlib.nullcontext() if is_url(path) else waiting_for(Path(path, ".lock"))
        with as_storage_error(path, "written"), lock:
            manifest = self._finished_manifest()
            if manifest:
                losses.check(self._data, manifest)
            else:
                self._begin(is_shared=self._workers is not on_this_machine)
                manifest = self._new_manifest()
                losses.check(self._data, manifest)
                self._publish(manifest)
            privacy.protect(path, self._source)
            return manifest

    def do_some(self, parts: Sequence[Part]) -> None:
        """Tokenizes only these parts. Other commands may do the others at the same time."""
        with as_storage_error(self._folder.path, "written"):
            if not self._finished_manifest():
                self._begin(is_shared=True)
                self._tokenized(parts)

    def _finished_manifest(self) -> TokenManifest | None:
        manifest = read_manifest(self._folder.path)
        if manifest and manifest.recipe != self._recipe:
            raise InputError(f"{self._folder} holds other prepared data, from {manifest.source}. Use another folder.")
        return manifest

    def _begin(self, is_shared: bool) -> None:
        """Marks the folder as being prepared, and refuses one that has anything else in it.

        The parts of an attempt with other settings are replaced, unless many machines have worked on them.
        """
        marker = self._folder / UNFINISHED
        # The marker is looked for twice, since another command may have begun in between.
        if UNFINISHED not in self._folder.entries() and files.expand(self._folder.path) and marker.read() is None:
            raise InputError(f"{self._folder} is not empty. Use another folder.")
        settings = recipe_of(self._encoder, [])
        shared_settings = None
        with contextlib.suppress(ValueError, AttributeError):  # a damaged marker protects nothing
            shared_settings = json.loads(marker.read() or "{}").get("shared_settings")
        if shared_settings not in (None, settings):
            raise InputError(
                f"{self._folder} holds parts that were prepared with another tokenizer or other settings. Give the "
                "same ones as with --part or --ray, or remove the folder."
            )
        if not shared_settings:
            marker.write(json.dumps({"shared_settings": settings if is_shared else None}).encode())
        privacy.protect(self._folder.path, self._source)  # before any token is in it

    def _new_manifest(self) -> TokenManifest:
        source = self._source
        tokenizer = self._encoder.tokenizer
        seq_len = self._encoder.seq_len
        dtype = self._encoder.dtype
        if source.is_of_folders:
            shards, counts, seq_len = in_place.of_folders(source.files, tokenizer)
            dtype = max(str(shard.dtype) for shard in shards)
        elif source.stays_in_place:
            assert isinstance(self._data, TokenData)
            shards, counts = in_place.of_files(source.files, self._data, tokenizer)
        else:
            parts = cut(source.files, self._data)
            shards, counts = self._joined(parts, self._tokenized(parts))
        if not shards:
            raise self._no_tokens_error(counts)
        return TokenManifest(
            fingerprint=fingerprint(tokenizer.fingerprint, shards),
            source=source.name,
            recipe=self._recipe,
            tokenizer=tokenizer.name,
            tokenizer_fingerprint=tokenizer.fingerprint,
            dtype=dtype,
            tokens=sum(shard.tokens for shard in shards),
            seq_len=seq_len,
            counts=counts,
            shards=shards,
        )

    def _tokenized(self, parts: Sequence[Part]) -> list[PartRecord]:
        """Returns the record of each part, once the workers have done those that are not done."""
        stored = files.for_each_file(self._tokenizer.stored_record, parts)
        done = {part.number: record for part, record in zip(parts, stored, strict=True) if record and record.is_done}
        missing = [part for part in parts if part.number not in done]
        progress = Progress(
            sum(part.size for part in parts if part.number in done),
            sum(record.counts.characters for record in done.values()),
            sum(record.tokens for record in done.values()),
        )

        def report_within_part(characters: int, tokens: int) -> None:
            self._report(progress.plus(min(part.size, characters), characters, tokens))

        with contextlib.closing(self._workers(self._tokenizer, missing, report_within_part)) as records:
            for index, part in enumerate(missing):
                try:
                    record = next(records)
                except InputError as error:
                    raise self._with_later_problems(error, missing[index:]) from None
                done[part.number] = record
                progress = progress.plus(part.size, record.counts.characters, record.tokens)
                self._report(progress)
        return [done[part.number] for part in parts]

    def _with_later_problems(self, error: InputError, parts: Sequence[Part]) -> InputError:
        """Adds to the error of the first part what is wrong with the beginnings of the next files, to save a round."""
        problems = Problems(self._located(problem, parts[0]) for problem in error.problems)
        next_files = (stretch.file for part in parts for stretch in part.stretches if not stretch.start)
        for file in itertools.islice(next_files, _MAX_CHECKED_FILES):
            with problems.noting():
                next(self._tokenizer.read(Stretch(file)), None)
        return InputError(*list(dict.fromkeys(problems))[:_MAX_PROBLEMS])

    def _located(self, message: str, part: Part) -> str:
        """Returns a message about a part with its line counted from the start of the file."""
        stretch = part.stretches[0]
        if not isinstance(self._data, FileData):
            return message
        return with_true_lines(message, stretch, formats.boundary_in(stretch.file.path, self._data))

    def _joined(self, parts: Sequence[Part], records: Sequence[PartRecord]) -> tuple[list[Shard], Counts]:
        """Returns the shards and the counts of all the parts together."""
        counts = Counts(files=len(self._source.files))
        for part, record in zip(parts, records, strict=True):
            earlier = counts.warnings
            counts += record.counts
            counts.warnings = (*earlier, *(self._located(warning, part) for warning in counts.warnings[len(earlier) :]))
        return [shard for record in records for shard in record.shards], counts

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

    def _publish(self, manifest: TokenManifest) -> None:
        """Writes the tokenizer and then the manifest, and removes what the manifest does not list."""
        for name, content in self._encoder.tokenizer.as_files().items():
            (self._folder / name).write(content)
        write_manifest(self._folder, manifest)
        listed = {name for shard in manifest.shards for name in (shard.path, checksums_name(shard.path))}
        leftovers = [name for name in self._folder.entries() if WORK_FILE.fullmatch(name) and name not in listed]
        files.for_each_file(lambda name: (self._folder / name).remove(), [*leftovers, UNFINISHED])
