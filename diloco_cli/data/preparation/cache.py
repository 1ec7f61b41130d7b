"""Finds the tokens for a run's `data`: it prepares them, finds them in the cache, or takes a prepared folder."""

import math
import posixpath
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from diloco_cli.data import sources
from diloco_cli.data.chat.template import check_stops, read_template
from diloco_cli.data.manifest import TokenManifest, read_manifest
from diloco_cli.data.preparation import losses, privacy
from diloco_cli.data.preparation.contents import Contents
from diloco_cli.data.preparation.encoders import encoder_for, recipe_of
from diloco_cli.data.preparation.encoding import Encoder
from diloco_cli.data.preparation.parts import cut
from diloco_cli.data.preparation.preparing import Preparation, Progress
from diloco_cli.data.preparation.progress_bar import progress_bar
from diloco_cli.data.preparation.tokenizing import PartTokenizer
from diloco_cli.data.shards import TokenShards
from diloco_cli.data.sources import TextSource
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError, refuse
from diloco_cli.spec.data import CachedData, ConversationData, Data, PreferenceData, SyntheticData, TokenData
from diloco_cli.store import cache_use

_VOCABULARY_STEP = 128  # a suggested model.vocab_size is a multiple of it


class Provided(NamedTuple):
    """The tokens of a run, ready for islands to read."""

    data: Data  # with the folders of its tokens recorded in it
    training: list[Contents]
    held_out: list[Contents]  # of data.eval_paths


def tokenizer_of(data: Data) -> Tokenizer:
    """Returns the tokenizer for new tokens or a new run. A stored run has its own."""
    folder = sources.first_prepared_folder(data.paths[0]) if isinstance(data, TokenData) else None
    if folder:
        shards = TokenShards(folder)
        stored = Tokenizer.stored(shards.folder)
        if shards.manifest.seq_len and stored.chat_template:
            check_stops(stored)
        if data.tokenizer and not Tokenizer.load(data.tokenizer).encodes_like(stored):
            raise InputError(f"{folder} was not prepared with data.tokenizer={data.tokenizer}. Leave that null.")
        return stored
    if data.tokenizer is None:
        raise InputError("Files of token ids do not say which tokenizer made them. Name it with data.tokenizer.")
    tokenizer = Tokenizer.load(data.tokenizer, getattr(data, "document_token", None))
    if isinstance(data, ConversationData):
        if data.template:
            tokenizer.set_chat_template(read_template(data.template))
        if tokenizer.chat_template or not isinstance(data, PreferenceData):  # pairs may be plain text
            check_stops(tokenizer)
    return tokenizer


def check_vocabulary(tokenizer: Tokenizer, vocab_size: int) -> None:
    """Refuses a model whose vocabulary is smaller than the tokenizer's."""
    if tokenizer.size > vocab_size:
        cause = f"the tokenizer, {tokenizer.name}, has {tokenizer.size:,} tokens"
        raise _small_vocabulary_error(vocab_size, tokenizer.size, cause)


def provide(data: Data, tokenizer: Tokenizer, vocab_size: int, seq_len: int, keep_tokens: bool = False) -> Provided:
    """Finds or prepares the tokens of every source, checks that they suit the run, and records their folders.

    `keep_tokens` takes the folders that were recorded before, whatever became of the files.
    """
    if isinstance(data, SyntheticData):
        return Provided(data, [], [])

    if keep_tokens and not _has_moved(data):
        training_sources = [TextSource(folder, []) for folder in data.prepared]
        held_out_sources = [TextSource(folder, []) for folder in data.eval_prepared]
    else:
        training_sources = sources.sources(data)
        held_out_sources = sources.eval_sources(data)
    encoder = encoder_for(data, tokenizer, seq_len)

    def contents_of(source: TextSource) -> Contents:
        return _contents(_prepared_folder(source, encoder, data, seq_len), source, tokenizer, vocab_size)

    training = list(map(contents_of, training_sources))
    held_out = list(map(contents_of, held_out_sources))

    manifests = [contents.manifest for contents in training + held_out]
    _check_distinct(manifests)
    refuse(_packing_problems(manifests, seq_len))

    recorded = {
        "prepared": tuple(contents.folder for contents in training),
        "eval_prepared": tuple(contents.folder for contents in held_out),
        "start_token": tokenizer.start,
        "is_packed": training[0].manifest.seq_len is not None,
    }
    return Provided(data.model_copy(update=recorded), training, held_out)


def entry_name(source: TextSource, encoder: Encoder, data: CachedData) -> str:
    """Returns the name of the source's entry in the cache. Tokens that are laid out in another way have another."""
    inputs: list[Sequence[object]] = list(source.files)
    if source.stays_in_place:
        inputs.append(["in place"])
    elif len(cut(source.files, data)) > 1:
        inputs.append(["in parts"])
    return recipe_of(encoder, inputs)


def cached_at(source: TextSource, encoder: Encoder, data: CachedData) -> str:
    """Returns the folder for the source's tokens. From then on, this process keeps it from being pruned."""
    folder = posixpath.join(data.cache, entry_name(source, encoder, data)) if source.files else source.name
    if cache_use.is_token_entry(folder):
        cache_use.hold(folder)
        if source.files:
            cache_use.record_sources(folder, dict(source.listings))
    return folder


def _small_vocabulary_error(size: int, needed: int, cause: str) -> InputError:
    suggested = math.ceil(needed / _VOCABULARY_STEP) * _VOCABULARY_STEP
    return InputError(f"model.vocab_size={size} is too small: {cause}. Use model.vocab_size={suggested}.")


def _check_distinct(manifests: Sequence[TokenManifest]) -> None:
    """Refuses two sources that have the same tokens."""
    seen: dict[str, TokenManifest] = {}  # by fingerprint
    for manifest in manifests:
        if manifest.fingerprint in seen:
            first = seen[manifest.fingerprint]
            raise InputError(f"{manifest.source} is named twice, or has the same text as {first.source}.")
        seen[manifest.fingerprint] = manifest


def _packing_problems(manifests: Sequence[TokenManifest], seq_len: int) -> Iterator[str]:
    """Yields a problem for mixing conversations with plain text, and for each source packed to another length."""
    packed = [manifest for manifest in manifests if manifest.seq_len]
    plain = [manifest for manifest in manifests if not manifest.seq_len]
    if packed and plain:
        yield f"{packed[0].source} holds conversations, and {plain[0].source} plain text. A run takes one kind."
    paired = [manifest for manifest in packed if manifest.counts.pairs]
    single = [manifest for manifest in packed if not manifest.counts.pairs]
    if paired and single:
        yield f"{paired[0].source} holds pairs, and {single[0].source} conversations. A run takes one kind."
    for manifest in packed:
        if manifest.seq_len != seq_len:
            yield (
                f"{manifest.source} was packed for train.seq_len={manifest.seq_len}, not {seq_len}. "
                "Use that, or prepare it anew."
            )


def _has_moved(data: CachedData) -> bool:
    """Says whether a run of data=tokens has to look for its tokens anew, since its recorded folders lack them."""
    if not isinstance(data, TokenData):
        return False
    return not data.prepared or not all(read_manifest(folder) for folder in data.prepared)


def _contents(folder: str, source: TextSource, tokenizer: Tokenizer, vocab_size: int) -> Contents:
    """Checks a source's tokens against the tokenizer and the model, and describes them."""
    shards = TokenShards(folder)
    manifest = shards.manifest
    if manifest.tokenizer_fingerprint != tokenizer.fingerprint:
        raise InputError(f"{shards.folder} was prepared with {manifest.tokenizer}, not {tokenizer.name}.")
    highest = manifest.counts.highest_id
    if highest >= vocab_size:
        raise _small_vocabulary_error(vocab_size, highest + 1, f"{manifest.source} has the token id {highest}")
    shards.check_sizes()
    return Contents.of(shards, source, tokenizer)


def _prepared_folder(source: TextSource, encoder: Encoder, data: CachedData, seq_len: int) -> str:
    """Returns the folder of the source's tokens. It prepares missing ones, up to data.auto_prepare_mb of text."""
    folder = cached_at(source, encoder, data)
    if not source.files:
        return folder
    manifest = read_manifest(folder)
    if manifest:
        privacy.protect(folder, source)
        losses.check(data, manifest)
        return folder

    limit = data.auto_prepare_mb * 1e6
    way_out = "Run `diloco data prepare` with the same data settings first"
    if data.encoder_version == 1:  # that command follows the newest rules
        way_out = "Raise that, so that the run can make its tokens again by the rules that it began with"
    too_large = InputError(f"{source.name} is over data.auto_prepare_mb={data.auto_prepare_mb:g}. {way_out}.")
    if source.size > limit and not source.stays_in_place:
        raise too_large
    with progress_bar(source.size) as show:

        def report(progress: Progress) -> None:
            if progress.characters > limit:
                raise too_large  # the size of a compressed file or a dataset shows only as it is read
            show(progress)

        Preparation(source, PartTokenizer(data, encoder.tokenizer, seq_len, folder), report=report).finish()
    return folder
