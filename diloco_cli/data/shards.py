"""Prepared data: one stream of token ids, in files that can be read at any place.

`NAME.tokens` holds little-endian ids, and `NAME.crc` the CRC-32 of each page of them. Every read checks its pages.
Another tool's file has no checksums, so only the range of its ids is checked.
"""

import bisect
import contextlib
import functools
import itertools
import math
import posixpath
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from diloco_cli.data.files import for_each_file
from diloco_cli.data.manifest import MANIFEST, Shard, digest_of, read_manifest, shard_name, write_manifest
from diloco_cli.data.tokenizer import Ids
from diloco_cli.errors import StorageError, TokensLost, as_bad_input
from diloco_cli.store.buckets.failures import reporting
from diloco_cli.store.buckets.object_stores import filesystem
from diloco_cli.store.files.location import Location, is_url, temporary_name
from diloco_cli.store.paths import location_of

PAGE_TOKENS = 4096
SHARD_TOKENS = 2**26

_SHARDS_WITH_CHECKSUMS_KEPT = 512  # those of a full shard take 64 KiB


class ShardWriter:
    """Writes the ids of one part of a source into shards, after the ones that an earlier attempt has `finished`.

    A shard appears whole or not at all, so two workers that are given the same part cannot spoil each other's files.
    """

    def __init__(self, folder: str, part: int, dtype: str, finished: Sequence[Shard], shard_tokens: int) -> None:
        self._folder = folder
        self._part = part
        self._shard_tokens = shard_tokens
        self.shards = list(finished)
        self._partial_page: Ids = np.empty(0, dtype)  # ids that wait until they fill a page
        self._file: Any = None
        self._checksums = b""
        self._tokens_in_file = 0

    @property
    def room(self) -> int:
        """The number of tokens that still fit into the current shard."""
        return self._shard_tokens - self._tokens_in_file - len(self._partial_page)

    @property
    def _target(self) -> Location:
        return location_of(self._folder) / shard_name(self._part, len(self.shards))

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
            target = self._target
            with reporting(self._folder, "written"):
                self._file.close()
                if not is_url(self._folder):
                    Path(self._file.name).replace(target.path)
            _checksum_file(target).write(self._checksums)
            self.shards.append(Shard(self._tokens_in_file, digest_of(self._checksums), target.name))
        self._partial_page = self._partial_page[:0]
        self._file = None
        self._checksums = b""
        self._tokens_in_file = 0

    def abandon(self) -> None:
        """Drops an unfinished shard, and ignores any error in doing so."""
        with contextlib.suppress(StorageError), reporting(self._folder, "written"):
            if self._file and is_url(self._folder):
                self._file.closed = True  # fsspec would otherwise close it later, which makes the object appear
                self._file.discard()
            elif self._file:
                Path(self._file.name).unlink()
                self._file.close()

    def _write_pages(self, ids: Ids) -> None:
        if not len(ids):
            return
        with reporting(self._folder, "written"):
            if not self._file and is_url(self._folder):
                self._file = filesystem(self._folder).open(self._target.path, "wb")
            elif not self._file:
                self._file = Path(self._folder, temporary_name(self._target.name)).open("wb")  # noqa: SIM115
            self._file.write(ids.tobytes())
        self._checksums += _checksums_of(ids)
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
        self._starts = [0, *itertools.accumulate(shard.tokens for shard in manifest.shards)]
        self._stored_checksums = functools.lru_cache(_SHARDS_WITH_CHECKSUMS_KEPT)(self._read_checksums)

    @property
    def is_remote(self) -> bool:
        """Whether all the tokens are behind URLs."""
        return all(is_url(shard.path) or is_url(self.folder) for shard in self.manifest.shards)

    def file_of(self, shard: Shard) -> Location:
        return _file(self.folder, shard.path)

    def check_sizes(self) -> None:
        """Raises TokensLost if a shard's file is missing, or has another size than the manifest says."""
        files = [self.file_of(shard) for shard in self.manifest.shards]
        folders = list(dict.fromkeys(file.parent for file in files))
        sizes = dict(zip(folders, for_each_file(lambda folder: folder.entries(), folders), strict=True))
        for shard, file in zip(self.manifest.shards, files, strict=True):
            if sizes[file.parent].get(file.name) != shard.offset + shard.tokens * self._dtype(shard).itemsize:
                raise self._damage_error(shard, "it is missing, or has another size")

    def read(self, start: int, count: int) -> Ids:
        """Returns `count` ids from `start` on. They may lie in several shards."""
        runs: list[Ids] = []
        stop = start + count
        while start < stop or not runs:
            index = bisect.bisect_right(self._starts, start) - 1
            shard = self.manifest.shards[index]
            first = start - self._starts[index]
            end = min(first + stop - start, shard.tokens)
            runs.append(self._unchecksummed(shard, first, end) if shard.id_limit else self._verified(shard, first, end))
            start += end - first
        return np.concatenate(runs) if len(runs) > 1 else runs[0]

    def copy_to(self, target: Location) -> None:
        """Makes `target` a folder with the same tokens, which only this user can read. A copy that was cut goes on.

        Tokens that are behind URLs stay there.
        """
        present = target.entries()
        if MANIFEST in present:
            return
        if self.is_remote:
            shards = [replace(shard, path=self.file_of(shard).path) for shard in self.manifest.shards]
        else:
            shards = []
            for number, start in enumerate(range(0, self.tokens, SHARD_TOKENS)):
                ids = self.read(start, min(SHARD_TOKENS, self.tokens - start)).astype(self.manifest.dtype, copy=False)
                checksums = _checksums_of(ids)
                file = target / shard_name(number)
                if file.name not in present:
                    _checksum_file(file).write(checksums, private=True)
                    file.write(ids.tobytes(), private=True)
                shards.append(Shard(len(ids), digest_of(checksums), file.name))
        write_manifest(target, replace(self.manifest, shards=shards), private=True)

    def _dtype(self, shard: Shard) -> np.dtype:
        return np.dtype(shard.dtype or self.manifest.dtype)

    def _verified(self, shard: Shard, first: int, end: int) -> Ids:
        """Returns some of a shard's ids, once the pages that they are in have been checked against their checksums."""
        first_page = first // PAGE_TOKENS
        end_page = math.ceil(end / PAGE_TOKENS)
        expected = self._stored_checksums(shard)[first_page:end_page]
        pages = self._ids(shard, first_page * PAGE_TOKENS, min(end_page * PAGE_TOKENS, shard.tokens))
        if _checksums_of(pages) != expected.tobytes():
            raise self._damage_error(shard, "its tokens do not match their checksums")
        return pages[first % PAGE_TOKENS :][: end - first]

    def _unchecksummed(self, shard: Shard, first: int, end: int) -> Ids:
        """Returns some ids of another tool's file, and refuses any that the tokenizer does not have."""
        ids = self._ids(shard, first, end)
        outside = np.flatnonzero((ids < 0) | (ids >= (shard.id_limit or 0)))
        if len(outside):
            raise TokensLost(
                f"{self.file_of(shard)}, token {first + outside[0] + 1:,}: the id {ids[outside[0]]} is not among the "
                f"{shard.id_limit:,} of {self.manifest.tokenizer}."
            )
        return ids.astype(np.uint32)

    def _ids(self, shard: Shard, first: int, end: int) -> Ids:
        dtype = self._dtype(shard)
        start_byte = shard.offset + first * dtype.itemsize
        end_byte = shard.offset + end * dtype.itemsize
        raw = self._read(shard, self.file_of(shard), start_byte, end_byte)
        if len(raw) != end_byte - start_byte:
            raise self._damage_error(shard, "it has become shorter")
        return np.frombuffer(raw, dtype)

    def _read_checksums(self, shard: Shard) -> Ids:
        """Returns the checksum of each page of a shard, once they have been checked against the manifest."""
        raw = self._read(shard, _checksum_file(self.file_of(shard)))
        if digest_of(raw) != shard.digest:
            raise self._damage_error(shard, "its checksums are not the manifest's")
        return np.frombuffer(raw, "<u4")

    def _read(self, shard: Shard, file: Location, start: int = 0, end: int | None = None) -> bytes:
        with as_bad_input():
            raw = file.read(start, end)
        if raw is None:
            raise self._damage_error(shard, f"{file.name} is missing")
        return raw

    def _damage_error(self, shard: Shard, how: str) -> TokensLost:
        file = self.file_of(shard)
        if shard.id_limit:
            return TokensLost(f"{file} is read where it lies, and has changed: {how}. Put it back as it was.")
        return TokensLost(f"{file} has changed since it was prepared: {how}. Remove its folder and prepare it again.")


def checksums_name(name: str) -> str:
    return f"{name.removesuffix('.tokens')}.crc"


@functools.lru_cache(maxsize=1024)  # it is needed for every sequence
def _file(folder: str, path: str) -> Location:
    return location_of(path) if is_url(path) or posixpath.isabs(path) else location_of(folder) / path


def _checksum_file(tokens: Location) -> Location:
    return tokens.parent / checksums_name(tokens.name)


def _checksums_of(ids: Ids) -> bytes:
    """Returns the checksum of each page of the ids, as they are stored."""
    pages = (ids[start : start + PAGE_TOKENS] for start in range(0, len(ids), PAGE_TOKENS))
    return b"".join(zlib.crc32(page.data).to_bytes(4, "little") for page in pages)
