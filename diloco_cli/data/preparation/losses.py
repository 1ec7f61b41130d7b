"""Refuses tokens that lose or misread more than a small share of their source.

It goes by the manifest alone, so that tokens from the cache are judged as new ones are.
"""

from collections.abc import Iterator

from diloco_cli.data.manifest import Counts, TokenManifest
from diloco_cli.errors import refuse
from diloco_cli.spec.data import CachedData, ConversationData, TextData, TokenData

_MAX_TEXT_SHARE = 0.01
_MAX_CONVERSATION_SHARE = 0.05


def check(data: CachedData, manifest: TokenManifest) -> None:
    """Refuses tokens that lose or misread too much of their source.

    A run that has begun, and so has a fingerprint, keeps its tokens. Ids from another tool are taken as they are.
    """
    if data.fingerprint or isinstance(data, TokenData):
        return
    problems = list(_lost_text(manifest))
    if isinstance(data, TextData) and data.format == "auto":
        problems += _misread_files(manifest)
    if isinstance(data, ConversationData) and data.too_long == "auto":
        problems += _long_conversations(manifest)
    refuse(problems)


def lengths_that_fit(counts: Counts) -> str:
    """Returns a sentence that names the train.seq_len for all conversations, and a shorter one for nearly all."""
    if not counts.needed_lengths:  # an earlier version did not record them
        return "Raise train.seq_len."
    longest = max(counts.needed_lengths)
    too_long = sum(counts.needed_lengths.values())
    for length, conversations in sorted(counts.needed_lengths.items()):
        too_long -= conversations
        if length < longest and too_long <= _MAX_CONVERSATION_SHARE * counts.documents:
            return f"Set train.seq_len={longest}, which fits all, or train.seq_len={length}, which cuts {too_long:,}."
    return f"Set train.seq_len={longest}, which fits all."


def _long_conversations(manifest: TokenManifest) -> Iterator[str]:
    """Yields a problem if too many conversations were cut or dropped for their length."""
    counts = manifest.counts
    too_long = counts.cut_conversations + counts.dropped_conversations
    if too_long > _MAX_CONVERSATION_SHARE * counts.documents:
        yield (
            f"{too_long:,} of the {counts.documents:,} conversations of {manifest.source} are longer than "
            f"train.seq_len={manifest.seq_len}, and at most {_MAX_CONVERSATION_SHARE:.0%} may be. "
            f"{lengths_that_fit(counts)} To train without their ends, or without them, set data.too_long=cut or drop."
        )


def _lost_text(manifest: TokenManifest) -> Iterator[str]:
    """Yields a problem if the tokenizer drops too many characters, and one if too many tokens are unknown."""
    counts = manifest.counts
    rule = f"At most {_MAX_TEXT_SHARE:.0%} may be lost. Use a tokenizer that covers this text, or clean the text."
    if counts.dropped_characters > _MAX_TEXT_SHARE * counts.characters:
        yield (
            f"data.tokenizer={manifest.tokenizer} drops {counts.dropped_characters:,} of the {counts.characters:,} "
            f"characters of {manifest.source}, because it has no token for them. {rule}"
        )
    tokens = manifest.tokens - counts.padding_tokens
    if counts.unknown_tokens > _MAX_TEXT_SHARE * tokens:
        yield (
            f"data.tokenizer={manifest.tokenizer} writes its token for unknown text as {counts.unknown_tokens:,} of "
            f"the {tokens:,} tokens of {manifest.source}. {rule}"
        )


def _misread_files(manifest: TokenManifest) -> Iterator[str]:
    """Yields a problem if too much of the source was read as plain text, but looks like something else."""
    counts = manifest.counts
    if counts.misreading:
        reason = counts.misreading
        share = counts.misread_characters / counts.characters
    else:
        # An earlier version left only its first warnings, which give a share of the files.
        reasons = [warning for warning in counts.warnings if "is read as one plain document" in warning]
        if not reasons:
            return
        reason = reasons[0]
        share = (len(reasons) + counts.more_warnings) / counts.files
    if share > _MAX_TEXT_SHARE:
        yield (
            f"{reason} Such files are {share:.1%} of the source, and may be at most {_MAX_TEXT_SHARE:.0%}. "
            "To leave them out, name them in data.exclude."
        )
