"""What was understood of a source, so that a user sees a misreading before a run is spent on it."""

import itertools
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from diloco_cli import wording
from diloco_cli.data.chat import marks
from diloco_cli.data.shards import TokenManifest, TokenShards
from diloco_cli.data.sources import TextSource
from diloco_cli.data.tokenizer import Tokenizer

_EXCERPT_TOKENS = 200
_EXCERPT_CHARACTERS = 100
_NAMES_SHOWN = 3
_SHOWN_OF_A_TURN = 300  # characters


class Contents(NamedTuple):
    folder: str
    manifest: TokenManifest
    read: Sequence[str]  # files; none if only the prepared folder is at hand
    left_out: dict[str, str]  # files, each with the reason
    excerpt: str
    example: Sequence[tuple[str, bool]] = ()  # the first conversation, in runs that are trained on or not

    @classmethod
    def of(cls, shards: TokenShards, source: TextSource, tokenizer: Tokenizer) -> "Contents":
        found = shards.folder, shards.manifest, [part.name for part in source.parts], dict(source.left_out)
        seq_len = shards.manifest.seq_len
        if seq_len:
            example = _first_conversation(shards.read(0, seq_len + 1).tolist(), tokenizer)
            return cls(*found, "".join(text for text, _ in example)[:_EXCERPT_CHARACTERS], example)
        first, *others = shards.read(0, min(shards.tokens, _EXCERPT_TOKENS)).tolist()
        document = [first, *itertools.takewhile(tokenizer.start.__ne__, others)]
        excerpt = tokenizer.decode(document)[:_EXCERPT_CHARACTERS]
        return cls(*found, excerpt)

    def as_json(self) -> dict[str, Any]:
        manifest = self.manifest
        about = {"source": manifest.source, "folder": self.folder, "fingerprint": manifest.fingerprint}
        seen = {"tokens": manifest.tokens, "read": self.read, "left_out": self.left_out, "excerpt": self.excerpt}
        example = [{"text": text, "trained": is_trained} for text, is_trained in self.example]
        return about | msgspec.to_builtins(manifest.counts) | seen | {"example": example}

    def lines(self) -> Iterator[str]:
        counts = self.manifest.counts
        formats = ", ".join(f"{number:,} {kind}" for kind, number in counts.formats.items())
        yield f"Files: {formats or f'{counts.files:,}'}" + (f" ({_some(self.read)})." if self.read else ".")
        by_reason = defaultdict[str, list[str]](list)
        for name, reason in self.left_out.items():
            by_reason[reason].append(name)
        yield from (f"Left out for {reason}: {_some(names)}." for reason, names in by_reason.items())
        figures = {
            "Conversations" if self.example else "Documents": counts.documents,
            f"Cut to train.seq_len={self.manifest.seq_len}": counts.cut_conversations,
            f"Dropped as too long for train.seq_len={self.manifest.seq_len}": counts.dropped_conversations,
            "Left out because they are empty": counts.empty_documents,
            "Bad records skipped": counts.bad_records,
        }
        told = "".join(f" {words}: {number:,}." for words, number in figures.items() if number)
        yield f"Text: {wording.count(self.manifest.tokens)} tokens.{told}"
        yield from self._conversation_lines() if self.example else [f"It begins: {self.excerpt!r}"]
        yield from (f"Warning: {each}" for each in self._warnings())

    def _conversation_lines(self) -> Iterator[str]:
        counts = self.manifest.counts
        tokens = self.manifest.tokens
        shares = (
            f"{counts.trained_tokens / tokens:.0%} of the tokens, and {counts.padding_tokens / tokens:.0%} are padding"
        )
        yield f"The loss is on {shares}. In the first conversation:"
        for text, is_trained in self.example:
            half = _SHOWN_OF_A_TURN // 2
            shown = f"{text[:half]!r} ... {text[-half:]!r}" if len(text) > _SHOWN_OF_A_TURN else repr(text)
            yield f"  {'trained' if is_trained else 'context'}  {shown}"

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


def _first_conversation(sequence: list[int], tokenizer: Tokenizer) -> list[tuple[str, bool]]:
    tokens = [sequence[0], *itertools.takewhile(lambda each: not marks.is_first(each), sequence[1:])]
    while tokens[-1] == marks.PADDING:
        tokens.pop()
    runs = itertools.groupby(tokens, marks.is_trained)
    return [(tokenizer.decode(list(map(marks.ids_of, run)), with_special_tokens=True), key) for key, run in runs]


def _some(paths: Sequence[str]) -> str:
    more = len(paths) - _NAMES_SHOWN
    return ", ".join(map(posixpath.basename, paths[:_NAMES_SHOWN])) + (f" and {more:,} more" if more > 0 else "")
