"""The manifest of a folder of prepared tokens: which files hold them, and what was counted on the way."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from diloco_cli.errors import InputError, as_bad_input
from diloco_cli.store.files.formats import VERSIONS, check_version
from diloco_cli.store.files.location import Location
from diloco_cli.store.paths import location_of

MANIFEST = "manifest.json"
UNFINISHED = "unfinished.json"  # marks a folder that has no manifest yet

_MAX_WARNINGS = 5


class Shard(msgspec.Struct, frozen=True, omit_defaults=True):
    """One file of tokens, as the manifest lists it."""

    tokens: int
    digest: str  # of its pages' checksums, or of its first bytes if it has none
    path: str = ""  # a name in the manifest's folder, or else an absolute path or a URL
    # The rest is for a file that is read where it lies.
    dtype: str | None = None  # in place of the manifest's
    offset: int = 0  # the bytes before the first id
    id_limit: int | None = None  # is given if the file has no checksums; every id is checked to be below it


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

    def warn(self, warning: str) -> None:
        """Keeps the first few warnings, and counts the others."""
        if len(self.warnings) < _MAX_WARNINGS:
            self.warnings += (warning,)
        else:
            self.more_warnings += 1

    def __add__(self, later: "Counts") -> "Counts":
        """Returns the counts of this stretch of a source together with those of a later one."""
        sums: dict[str, Any] = {}
        for name, value in asdict(later).items():
            earlier = getattr(self, name)
            sums[name] = dict(Counter(earlier) + Counter(value)) if isinstance(value, dict) else earlier + value
        total = Counts(**sums)
        total.highest_id = max(self.highest_id, later.highest_id)
        total.misreading = self.misreading or later.misreading
        total.warnings = self.warnings
        for warning in later.warnings:
            total.warn(warning)
        return total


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
    """Returns a digest of the tokenizer and of what the shards hold, wherever their files are."""
    contents = [Shard(shard.tokens, shard.digest) for shard in shards]
    return digest_of(msgspec.json.encode([tokenizer_fingerprint, contents]))


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def shard_name(part: int, number: int = 0) -> str:
    """Returns the name of the file of a part's shard. Most parts have only one."""
    return f"{part:05d}-{number}.tokens" if number else f"{part:05d}.tokens"


def read_manifest(folder: str) -> TokenManifest | None:
    """Returns the folder's manifest, or None if it has none."""
    file = location_of(folder) / MANIFEST
    with as_bad_input():
        content = file.read()
        if content is None:
            return None
    try:
        document = msgspec.json.decode(content, type=dict[str, Any])
        stored_format = check_version("tokens", document.get("format"), file)
        manifest = msgspec.convert(document, TokenManifest, str_keys=True)
    except msgspec.DecodeError as error:
        raise InputError(f"{file} cannot be read: {error}") from None
    if stored_format < 3:
        named = [replace(shard, path=shard_name(index)) for index, shard in enumerate(manifest.shards)]
        return replace(manifest, format=VERSIONS["tokens"], shards=named)
    return manifest


def write_manifest(folder: Location, manifest: TokenManifest, private: bool = False) -> None:
    (folder / MANIFEST).write(msgspec.json.format(msgspec.json.encode(manifest)), private)
