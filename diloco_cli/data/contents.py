"""What was understood of a source, so that a user sees a misreading before a run is spent on it."""

import itertools
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from diloco_cli import wording
from diloco_cli.data.shards import TokenManifest, TokenShards
from diloco_cli.data.sources import TextSource
from diloco_cli.data.tokenizer import Tokenizer

_EXCERPT_TOKENS, _EXCERPT_CHARACTERS = 200, 100
_NAMES_SHOWN = 3


class Contents(NamedTuple):
    folder: str
    manifest: TokenManifest
    read: Sequence[str]  # files; none if only the prepared folder is at hand
    left_out: dict[str, str]  # files, each with the reason
    excerpt: str

    @classmethod
    def of(cls, shards: TokenShards, source: TextSource, tokenizer: Tokenizer) -> "Contents":
        first, *others = shards.read(0, min(shards.tokens, _EXCERPT_TOKENS)).tolist()
        document = [first, *itertools.takewhile(tokenizer.start.__ne__, others)]
        excerpt = tokenizer.decode(document)[:_EXCERPT_CHARACTERS]
        return cls(shards.folder, shards.manifest, [part.name for part in source.parts], dict(source.left_out), excerpt)

    def as_json(self) -> dict[str, Any]:
        manifest = self.manifest
        about = {"source": manifest.source, "folder": self.folder, "fingerprint": manifest.fingerprint}
        seen = {"tokens": manifest.tokens, "read": self.read, "left_out": self.left_out, "excerpt": self.excerpt}
        return about | msgspec.to_builtins(manifest.counts) | seen

    def lines(self) -> Iterator[str]:
        counts = self.manifest.counts
        formats = ", ".join(f"{number:,} {kind}" for kind, number in counts.formats.items())
        yield f"Files: {formats or f'{counts.files:,}'}" + (f" ({_some(self.read)})." if self.read else ".")
        by_reason = defaultdict[str, list[str]](list)
        for name, reason in self.left_out.items():
            by_reason[reason].append(name)
        yield from (f"Left out for {reason}: {_some(names)}." for reason, names in by_reason.items())
        figures = {
            "Documents": counts.documents,
            "Left out because they are empty": counts.empty_documents,
            "Bad records skipped": counts.bad_records,
        }
        told = "".join(f" {words}: {number:,}." for words, number in figures.items() if number)
        yield f"Text: {wording.count(self.manifest.tokens)} tokens.{told}"
        yield f"It begins: {self.excerpt!r}"
        yield from (f"Warning: {each}" for each in self._warnings())

    def _warnings(self) -> Iterator[str]:
        counts = self.manifest.counts
        if counts.dropped_characters:
            yield f"The tokenizer dropped {counts.dropped_characters:,} characters that it has no token for."
        if counts.unknown_tokens:
            yield f"The tokenizer wrote its token for unknown text {counts.unknown_tokens:,} times."
        yield from counts.warnings
        if counts.more_warnings:
            yield f"There are {counts.more_warnings:,} more warnings."


def describe(training: Sequence[Contents], held_out: Sequence[Contents]) -> Iterator[str]:
    for label, group in ("Data", training), ("Held out", held_out):
        for contents in group:
            yield f"{label}: {contents.manifest.source}"
            yield from (f"  {line}" for line in contents.lines())


def _some(paths: Sequence[str]) -> str:
    more = len(paths) - _NAMES_SHOWN
    return ", ".join(map(posixpath.basename, paths[:_NAMES_SHOWN])) + (f" and {more:,} more" if more > 0 else "")
