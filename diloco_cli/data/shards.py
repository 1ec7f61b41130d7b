"""Prepared data: one stream of token ids, in files that can be read at any place, and a manifest that comes last.

`NNNNN.tokens` holds little-endian ids, and `NNNNN.crc` the CRC-32 of each page of them. Every read checks its pages.
"""

import contextlib
import functools
import hashlib
import math
import zlib
from collections.abc import Sequence
from typing import Any, BinaryIO

import msgspec
import numpy as np

from diloco_cli.data.tokenizer import Ids
from diloco_cli.errors import InputError, StorageError, TokensLost, as_bad_input
from diloco_cli.store.buckets.failures import reporting
from diloco_cli.store.buckets.object_stores import filesystem
from diloco_cli.store.files.formats import VERSIONS, check_version
from diloco_cli.store.files.location import Location
from diloco_cli.store.paths import location_of

MANIFEST = "manifest.json"
PAGE_TOKENS = 4096
SHARD_TOKENS = 2**26


class Shard(msgspec.Struct, frozen=True):
    """One file of tokens, as the manifest lists it."""

    tokens: int
    digest: str  # of its pages' checksums


class Counts(msgspec.Struct):
    """What was counted while a source was prepared."""

    files: int = 0
    documents: int = 0
    empty_documents: int = 0  # left out
    characters: int = 0  # or bytes, of files that hold ids
    # Data that an earlier version prepared has none of the following fields.
    bad_records: int = 0  # left out
    dropped_characters: int = 0  # by the tokenizer
    unknown_tokens: int = 0
    highest_id: int = 0
    documents_with_spelled_tokens: int = 0  # they begin with a special token's spelling, which stays text
    formats: dict[str, int] = {}  # the number of files in each format
    warnings: tuple[str, ...] = ()  # the first few
    more_warnings: int = 0
    misread_characters: int = 0  # of files that are read as plain text, and look like something else
    misreading: str = ""  # what is wrong with the first of those
    # The rest is for conversations. Those that are dropped for their length are among the `documents`.
    cut_conversations: int = 0
    dropped_conversations: int = 0
    pairs: int = 0  # of a chosen and a rejected side; each counts as one conversation
    split_conversations: int = 0  # into several texts, since the template rewrites a turn once others follow
    unwanted_conversations: int = 0  # left out, as their records say; they are not among the `documents`
    trained_tokens: int = 0
    padding_tokens: int = 0
    needed_lengths: dict[int, int] = {}  # for those that are too long: a seq_len, and how many would first fit in it
    added_tokens: dict[int, int] = {}  # how often each of the tokenizer's added tokens occurs


class TokenManifest(msgspec.Struct, frozen=True, kw_only=True):
    """Describes a folder of prepared tokens. It is written last, so a folder that has one is complete."""

    format: int = VERSIONS["tokens"]
    fingerprint: str  # of the tokens and the tokenizer
    source: str
    recipe: str  # a digest of the files and settings that it was made from
    tokenizer: str
    tokenizer_fingerprint: str
    dtype: str
    tokens: int
    seq_len: int | None = None  # if the stream is packed sequences of seq_len + 1 ids, with the bits of `chat.marks`
    counts: Counts
    shards: list[Shard]


def fingerprint(tokenizer_fingerprint: str, shards: Sequence[Shard]) -> str:
    return hashlib.sha256(msgspec.json.encode([tokenizer_fingerprint, shards])).hexdigest()[:16]


def read_manifest(folder: str) -> TokenManifest | None:
    """Returns the folder's manifest, or None if it has none."""
    file = location_of(folder) / MANIFEST
    with as_bad_input():
        content = file.read()
        if content is None:
            return None
    try:
        document = msgspec.json.decode(content, type=dict[str, Any])
        check_version("tokens", document.get("format"), file)
        return msgspec.convert(document, TokenManifest, str_keys=True)
    except msgspec.DecodeError as error:
        raise InputError(f"{file} cannot be read: {error}") from None


class ShardWriter:
    """Writes ids into numbered shards, after the ones that an earlier attempt has `finished`."""

    def __init__(self, folder: str, dtype: str, finished: Sequence[Shard], shard_tokens: int) -> None:
        self._folder = folder
        self._shard_tokens = shard_tokens
        self.shards = list(finished)
        self._partial_page: Ids = np.empty(0, dtype)  # ids that wait until they fill a page
        self._file: BinaryIO | None = None
        self._checksums: list[int] = []
        self._tokens_in_file = 0

    @property
    def room(self) -> int:
        """The number of tokens that still fit into the current shard."""
        return self._shard_tokens - self._tokens_in_file - len(self._partial_page)

    def write(self, ids: Ids) -> None:
        """Appends the ids, of which there may be at most `room`, to the current shard."""
        pending = np.concatenate([self._partial_page, ids], dtype=self._partial_page.dtype)
        in_whole_pages = len(pending) // PAGE_TOKENS * PAGE_TOKENS
        self._write_pages(pending[:in_whole_pages])
        self._partial_page = pending[in_whole_pages:]

    def finish_shard(self) -> None:
        """Closes the current shard and writes its checksums. A shard with no tokens leaves no files."""
        self._write_pages(self._partial_page)
        if self._file:
            with reporting(self._folder, "written"):
                self._file.close()
            checksums = np.array(self._checksums, "<u4").tobytes()
            _file(self._folder, len(self.shards), "crc").write(checksums)
            self.shards.append(Shard(self._tokens_in_file, _digest(checksums)))
        self._partial_page = self._partial_page[:0]
        self._file = None
        self._checksums = []
        self._tokens_in_file = 0

    def abandon(self) -> None:
        """Closes an unfinished shard's file, and ignores any error in doing so."""
        with contextlib.suppress(StorageError), reporting(self._folder, "written"):
            if self._file:
                self._file.close()

    def _write_pages(self, ids: Ids) -> None:
        if not len(ids):
            return
        path = _file(self._folder, len(self.shards), "tokens").path
        with reporting(self._folder, "written"):
            if not self._file:
                self._file = filesystem(path).open(path, "wb")
            self._file.write(ids.tobytes())
        for start in range(0, len(ids), PAGE_TOKENS):
            self._checksums.append(zlib.crc32(ids[start : start + PAGE_TOKENS].data))
        self._tokens_in_file += len(ids)


class TokenShards:
    """Reads a folder of prepared tokens as one stream. Any thread may read."""

    def __init__(self, folder: str) -> None:
        manifest = read_manifest(folder)
        if manifest is None:
            raise TokensLost(f"{folder} holds no prepared data: it has no {MANIFEST}. `diloco data prepare` makes it.")
        self.folder = folder
        self.manifest = manifest
        self.tokens = manifest.tokens
        self._bytes_per_id = np.dtype(manifest.dtype).itemsize
        self._checksums: dict[int, Ids] = {}

    def check_sizes(self) -> None:
        """Raises TokensLost if a shard's file is missing, or has another size than the manifest says."""
        sizes = location_of(self.folder).entries()
        for index, shard in enumerate(self.manifest.shards):
            if sizes.get(_file(self.folder, index, "tokens").name) != shard.tokens * self._bytes_per_id:
                raise self._damage_error(index, "it is missing, or has another size")

    def read(self, start: int, count: int) -> Ids:
        """Returns `count` ids from `start` on. They may lie in several shards."""
        tokens_per_shard = self.manifest.shards[0].tokens  # only the last shard may have fewer
        index, first = divmod(start, tokens_per_shard)
        end = min(first + count, self.manifest.shards[index].tokens)
        first_page, first_in_page = divmod(first, PAGE_TOKENS)
        pages = self._pages(index, first_page, math.ceil(end / PAGE_TOKENS))
        ids = pages[first_in_page:][: end - first]
        if len(ids) == count:
            return ids
        return np.concatenate([ids, self.read(start + len(ids), count - len(ids))])

    def _pages(self, index: int, first_page: int, end_page: int) -> Ids:
        """Returns the ids in these pages of shard `index`, once they have been checked against their checksums."""
        page_bytes = PAGE_TOKENS * self._bytes_per_id
        expected = self._checksums_of(index)[first_page:end_page].tolist()
        raw = self._read(index, "tokens", first_page * page_bytes, end_page * page_bytes)
        actual = [zlib.crc32(raw[start : start + page_bytes]) for start in range(0, len(raw), page_bytes)]
        if actual != expected:
            raise self._damage_error(index, "its tokens do not match their checksums")
        return np.frombuffer(raw, self.manifest.dtype)

    def _checksums_of(self, index: int) -> Ids:
        """Returns the checksum of each page of a shard. They are read once, and checked against the manifest."""
        if index not in self._checksums:
            raw = self._read(index, "crc")
            if _digest(raw) != self.manifest.shards[index].digest:
                raise self._damage_error(index, "its checksums are not the manifest's")
            self._checksums[index] = np.frombuffer(raw, "<u4")
        return self._checksums[index]

    def _read(self, index: int, suffix: str, start: int = 0, end: int | None = None) -> bytes:
        with as_bad_input():
            file = _file(self.folder, index, suffix)
            raw = file.read(start, end)
            if raw is None:
                raise self._damage_error(index, f"{file.name} is missing")
        return raw

    def _damage_error(self, index: int, how: str) -> TokensLost:
        file = _file(self.folder, index, "tokens")
        return TokensLost(f"{file} has changed since it was prepared: {how}. Remove its folder and prepare it again.")


@functools.lru_cache(maxsize=1024)  # it is needed for every sequence
def _file(folder: str, index: int, suffix: str) -> Location:
    return location_of(folder) / f"{index:05d}.{suffix}"


def _digest(checksums: bytes) -> str:
    return hashlib.sha256(checksums).hexdigest()[:16]
