"""From a run's `data` to tokens that islands can read: prepared now, found in the cache, or prepared beforehand."""

import functools
import posixpath
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from diloco_cli.data import sources
from diloco_cli.data.chat.packing import ConversationEncoder
from diloco_cli.data.chat.template import check_stops, read_template
from diloco_cli.data.preparation import losses, preparing, privacy
from diloco_cli.data.preparation.contents import Contents
from diloco_cli.data.preparation.encoding import DocumentEncoder, Encoder
from diloco_cli.data.preparation.preparing import PreparationProgress
from diloco_cli.data.preparation.progress_bar import progress_bar
from diloco_cli.data.shards import TokenManifest, TokenShards, read_manifest
from diloco_cli.data.sources import TextSource
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError, refuse
from diloco_cli.spec.data import CachedData, ChatData, Data, SyntheticData, TokenData
from diloco_cli.store import cache_use


class Provided(NamedTuple):
    data: Data  # with the folders of its tokens recorded in it
    training: list[Contents]
    held_out: list[Contents]  # of data.eval_paths


def tokenizer_of(data: Data) -> Tokenizer:
    """Returns the tokenizer for new tokens or a new run. A stored run has its own."""
    if isinstance(data, TokenData) and sources.is_prepared(data.paths[0]):
        shards = TokenShards(data.paths[0])
        stored = Tokenizer.stored(shards.folder)
        if shards.manifest.seq_len:
            check_stops(stored)
        if data.tokenizer and not Tokenizer.load(data.tokenizer).encodes_like(stored):
            raise InputError(f"{data.paths[0]} was not prepared with data.tokenizer={data.tokenizer}. Leave that null.")
        return stored
    if data.tokenizer is None:
        raise InputError("Files of token ids do not say which tokenizer made them. Name it with data.tokenizer.")
    tokenizer = Tokenizer.load(data.tokenizer, getattr(data, "document_token", None))
    if isinstance(data, ChatData):
        if data.template:
            tokenizer.set_chat_template(read_template(data.template))
        check_stops(tokenizer)
    return tokenizer


def encoder_for(data: CachedData, tokenizer: Tokenizer, seq_len: int) -> Encoder:
    return (
        ConversationEncoder(tokenizer, data, seq_len)
        if isinstance(data, ChatData)
        else DocumentEncoder(tokenizer, data)
    )


def check_vocabulary(tokenizer: Tokenizer, vocab_size: int) -> None:
    if tokenizer.size > vocab_size:
        cause = f"the tokenizer, {tokenizer.name}, has {tokenizer.size:,} tokens"
        raise _small_vocabulary(vocab_size, tokenizer.size, cause)


def provide(data: Data, tokenizer: Tokenizer, vocab_size: int, seq_len: int, keep_tokens: bool = False) -> Provided:
    """`keep_tokens` takes the folders that were recorded before, whatever became of the files."""
    if isinstance(data, SyntheticData):
        return Provided(data, [], [])
    if keep_tokens and not _has_moved(data):
        found = [[TextSource(folder, []) for folder in each] for each in (data.prepared, data.eval_prepared)]
    else:
        found = [sources.sources(data, tokenizer), sources.eval_sources(data, tokenizer)]
    encoder = encoder_for(data, tokenizer, seq_len)
    training, held_out = ([_contents(source, encoder, data, vocab_size) for source in each] for each in found)
    seen: dict[str, Contents] = {}
    for each in training + held_out:
        first = seen.setdefault(each.manifest.fingerprint, each)
        if first is not each:
            raise InputError(f"{each.manifest.source} is named twice, or has the same text as {first.manifest.source}.")
    refuse(_packing_problems([each.manifest for each in training + held_out], seq_len))
    recorded = {
        "prepared": tuple(each.folder for each in training),
        "eval_prepared": tuple(each.folder for each in held_out),
        "start_token": tokenizer.start,
        "is_packed": training[0].manifest.seq_len is not None,
    }
    return Provided(data.model_copy(update=recorded), training, held_out)


def cached_at(source: TextSource, encoder: Encoder, data: CachedData) -> str:
    """From now on, this process keeps the folder from being pruned."""
    folder = posixpath.join(data.cache, preparing.recipe(source, encoder)) if source.parts else source.name
    if cache_use.is_token_entry(folder):
        cache_use.hold(folder)
        if source.parts:
            cache_use.record_sources(folder, dict(source.listings))
    return folder


def _small_vocabulary(size: int, needed: int, cause: str) -> InputError:
    return InputError(f"model.vocab_size={size} is too small: {cause}. Use model.vocab_size={-(-needed // 128) * 128}.")


def _packing_problems(manifests: Sequence[TokenManifest], seq_len: int) -> Iterator[str]:
    packed, plain = ([each for each in manifests if bool(each.seq_len) == wanted] for wanted in (True, False))
    if packed and plain:
        yield f"{packed[0].source} holds conversations, and {plain[0].source} plain text. A run takes one kind."
    for each in (each for each in packed if each.seq_len != seq_len):
        yield f"{each.source} was packed for train.seq_len={each.seq_len}, not {seq_len}. Use that, or prepare it anew."


def _has_moved(data: CachedData) -> bool:
    return isinstance(data, TokenData) and not (data.prepared and all(map(read_manifest, data.prepared)))


def _contents(source: TextSource, encoder: Encoder, data: CachedData, vocab_size: int) -> Contents:
    shards = TokenShards(_small_or_cached(source, encoder, data))
    tokenizer = encoder.tokenizer
    manifest = shards.manifest
    if manifest.tokenizer_fingerprint != tokenizer.fingerprint:
        raise InputError(f"{shards.folder} was prepared with {manifest.tokenizer}, not {tokenizer.name}.")
    highest = manifest.counts.highest_id
    if highest >= vocab_size:
        raise _small_vocabulary(vocab_size, highest + 1, f"{manifest.source} has the token id {highest}")
    shards.check_sizes()
    return Contents.of(shards, source, tokenizer)


def _small_or_cached(source: TextSource, encoder: Encoder, data: CachedData) -> str:
    folder = cached_at(source, encoder, data)
    limit = data.auto_prepare_mb * 1e6
    if not source.parts:
        return folder
    check = functools.partial(losses.check, data)
    manifest = read_manifest(folder)
    if manifest:
        privacy.protect(folder, source)
        check(manifest)
        return folder
    too_large = InputError(
        f"{source.name} is over data.auto_prepare_mb={data.auto_prepare_mb:g}. Run `diloco data prepare` with the "
        "same data settings first."
    )
    if sum(part.size for part in source.parts) > limit:
        raise too_large
    with progress_bar(source) as show:

        def report(now: PreparationProgress) -> None:
            if now.characters > limit:
                raise too_large
            show(now)

        preparing.prepare(source, encoder, folder, report, check=check)
    return folder
