"""What was understood of a source, so that a user sees a misreading before a run is spent on it."""

import itertools
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from diloco_cli import wording
from diloco_cli.data.chat import marks
from diloco_cli.data.manifest import TokenManifest
from diloco_cli.data.shards import TokenShards
from diloco_cli.data.sources import TextSource
from diloco_cli.data.tokenizer import Tokenizer

_EXCERPT_TOKENS = 200
_EXCERPT_CHARACTERS = 100
_SHOWN_OF_A_TURN = 300  # characters


class Contents(NamedTuple):
    """What a prepared source turned out to hold, to be shown to the user."""

    folder: str
    manifest: TokenManifest
    read: Sequence[str]  # the files that were read; none if only the prepared folder is at hand
    left_out: dict[str, str]  # files, each with the reason
    excerpt: str
    example: Sequence[tuple[str, bool]] = ()  # the first conversation, in runs that are trained on or not

    @classmethod
    def of(cls, shards: TokenShards, source: TextSource, tokenizer: Tokenizer) -> "Contents":
        """Describes the prepared source, with an excerpt that is decoded from its first tokens."""
        seq_len = shards.manifest.seq_len
        example: Sequence[tuple[str, bool]] = ()
        if seq_len:
            example = _first_conversation(shards.read(0, seq_len + 1).tolist(), tokenizer)
            beginning = "".join(text for text, _ in example)
        else:
            beginning = _beginning_of_first_document(shards, tokenizer)
        return cls(
            shards.folder,
            shards.manifest,
            read=[file.path for file in source.files],
            left_out=dict(source.left_out),
            excerpt=beginning[:_EXCERPT_CHARACTERS],
            example=example,
        )

    def as_json(self) -> dict[str, Any]:
        manifest = self.manifest
        about = {"source": manifest.source, "folder": self.folder, "fingerprint": manifest.fingerprint}
        seen = {"tokens": manifest.tokens, "read": self.read, "left_out": self.left_out, "excerpt": self.excerpt}
        example = [{"text": text, "trained": is_trained} for text, is_trained in self.example]
        return about | msgspec.to_builtins(manifest.counts) | seen | {"example": example}

    def lines(self) -> Iterator[str]:
        """Yields the lines that describe the source: its files, its counts, how it begins, and any warnings."""
        counts = self.manifest.counts
        formats = ", ".join(f"{number:,} {kind}" for kind, number in counts.formats.items())
        file_counts = formats or f"{counts.files:,}"
        file_names = f" ({_first_few_names(self.read)})" if self.read else ""
        yield f"Files: {file_counts}{file_names}."
        by_reason = defaultdict[str, list[str]](list)
        for name, reason in self.left_out.items():
            by_reason[reason].append(name)
        for reason, names in by_reason.items():
            yield f"Left out for {reason}: {_first_few_names(names)}."
        figures = {
            f"{self._unit.title()}s": counts.documents,
            f"Cut to train.seq_len={self.manifest.seq_len}": counts.cut_conversations,
            f"Dropped as too long for train.seq_len={self.manifest.seq_len}": counts.dropped_conversations,
            "Trained in several parts, since the template rewrites earlier turns": counts.split_conversations,
            "Left out because they are empty": counts.empty_documents,
            "Left out because they are marked as not to be trained on": counts.unwanted_conversations,
            "Bad records skipped": counts.bad_records,
        }
        sentences = "".join(f" {label}: {number:,}." for label, number in figures.items() if number)
        yield f"Text: {wording.count(self.manifest.tokens)} tokens.{sentences}"

        if self.example:
            yield from self._conversation_lines()
        else:
            yield f"It begins: {self.excerpt!r}"
        for warning in self._warnings():
            yield f"Warning: {warning}"

    @property
    def _unit(self) -> str:
        if self.manifest.counts.pairs:
            return "pair"
        return "conversation" if self.example else "document"

    def _conversation_lines(self) -> Iterator[str]:
        counts = self.manifest.counts
        tokens = self.manifest.tokens
        shares = (
            f"{counts.trained_tokens / tokens:.0%} of the tokens, and {counts.padding_tokens / tokens:.0%} are padding"
        )
        yield f"The loss is on {shares}. In the first {self._unit}:"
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
        if counts.documents_with_spelled_tokens:
            yield (
                f"{counts.documents_with_spelled_tokens:,} documents begin with the spelling of a special token, which "
                "is taken for ordinary text. If a chat template wrote them, set data.parse_special_tokens=true."
            )
        yield from counts.warnings
        if counts.more_warnings:
            yield f"There are {counts.more_warnings:,} more warnings."


def describe(training: Sequence[Contents], held_out: Sequence[Contents]) -> Iterator[str]:
    """Yields a heading and indented lines for each training source, and then for each held-out one."""
    for label, group in ("Data", training), ("Held out", held_out):
        for contents in group:
            yield f"{label}: {contents.manifest.source}"
            yield from (f"  {line}" for line in contents.lines())


def _beginning_of_first_document(shards: TokenShards, tokenizer: Tokenizer) -> str:
    first, *following = shards.read(0, min(shards.tokens, _EXCERPT_TOKENS)).tolist()
    rest_of_document = itertools.takewhile(lambda token: token != tokenizer.start, following)
    return tokenizer.decode([first, *rest_of_document])


def _first_conversation(sequence: list[int], tokenizer: Tokenizer) -> list[tuple[str, bool]]:
    """Returns the first conversation of a packed sequence as runs of text, each with whether it is trained on."""
    tokens = [sequence[0], *itertools.takewhile(lambda token: not marks.is_first(token), sequence[1:])]
    while tokens[-1] == marks.PADDING:
        tokens.pop()

    runs = []
    for is_trained, run in itertools.groupby(tokens, marks.is_trained):
        ids = [marks.ids_of(token) for token in run]
        runs.append((tokenizer.decode(ids, with_special_tokens=True), is_trained))
    return runs


def _first_few_names(paths: Sequence[str]) -> str:
    return wording.first_few([posixpath.basename(path) for path in paths])
