"""From a run's `data` to tokens that islands can read: prepared now, found in the cache, or prepared beforehand."""

import contextlib
import posixpath
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

from diloco_cli import wording
from diloco_cli.data import preparing
from diloco_cli.data.preparing import PreparationProgress
from diloco_cli.data.shards import TokenManifest, TokenShards, read_manifest
from diloco_cli.data.sources import TextSource, sources
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError
from diloco_cli.spec.data import Data, TokenData, Untokenized

_PLAIN_CHARACTERS = 2**28  # between two lines, off a terminal


def tokenizer_of(data: Data) -> Tokenizer:
    if isinstance(data, TokenData):
        stored = Tokenizer.stored(TokenShards(data.paths[0]).folder)
        if data.tokenizer and not Tokenizer.load(data.tokenizer).encodes_like(stored):
            raise InputError(f"{data.paths[0]} was not prepared with data.tokenizer={data.tokenizer}. Leave that null.")
        return stored
    return Tokenizer.load(data.tokenizer, data.document_token if isinstance(data, Untokenized) else None)


def check_vocabulary(tokenizer: Tokenizer, vocab_size: int) -> None:
    if tokenizer.size > vocab_size:
        raise InputError(
            f"model.vocab_size={vocab_size} is too small: the tokenizer, {tokenizer.name}, has {tokenizer.size:,} "
            f"tokens. Use model.vocab_size={-(-tokenizer.size // 128) * 128}."
        )


def provide(data: Data, tokenizer: Tokenizer, keep_tokens: bool = False) -> tuple[Data, list[TokenManifest]]:
    """The section, with the folders of its tokens recorded in it. `keep_tokens` takes those recorded before."""
    folders = data.paths if isinstance(data, TokenData) else data.prepared
    if isinstance(data, Untokenized) and not keep_tokens:
        folders = tuple(_small_or_cached(source, tokenizer, data) for source in sources(data))
    manifests: dict[str, TokenManifest] = {}
    for prepared in map(TokenShards, folders):
        if prepared.manifest.tokenizer_fingerprint != tokenizer.fingerprint:
            raise InputError(
                f"{prepared.folder} was prepared with {prepared.manifest.tokenizer}, not {tokenizer.name}."
            )
        if manifests.setdefault(prepared.manifest.fingerprint, prepared.manifest) is not prepared.manifest:
            raise InputError(f"{prepared.manifest.source} is in data.paths twice, or has the same text as another.")
        prepared.check_sizes()
    return data.model_copy(update={"prepared": folders, "start_token": tokenizer.start}), list(manifests.values())


def cached_at(source: TextSource, tokenizer: Tokenizer, data: Untokenized) -> str:
    return posixpath.join(data.cache, preparing.recipe(source, tokenizer))


def describe(manifest: TokenManifest) -> str:
    counts = manifest.counts
    empty = f" Left out because they are empty: {counts.empty_documents:,}." if counts.empty_documents else ""
    return f"Text: {wording.count(manifest.tokens)} tokens. Documents: {counts.documents:,}.{empty}"


@contextlib.contextmanager
def progress_bar(source: TextSource) -> Iterator[Callable[[PreparationProgress], None]]:
    """On standard error. Within a file it goes by characters, so a compressed one seems to end early."""
    console, sizes = Console(stderr=True, markup=False, emoji=False, highlight=False), [p.size for p in source.parts]
    columns = (
        progress.BarColumn(24),
        progress.TaskProgressColumn(),
        "{task.description}",
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=console, transient=True, disable=not console.is_interactive) as bar:
        task = bar.add_task("", total=sum(sizes) or None)
        last = entered = PreparationProgress(0, 0, 0)

        def report(now: PreparationProgress) -> None:
            nonlocal last, entered
            entered = last if now.part != last.part else entered
            done = sum(sizes[: now.part]) + min(sizes[now.part], now.characters - entered.characters)
            words = f"{wording.count(now.tokens)} tokens, file {now.part + 1:,} of {len(sizes):,}"
            bar.update(task, completed=done, description=words)
            if bar.disable and now.characters // _PLAIN_CHARACTERS > last.characters // _PLAIN_CHARACTERS:
                console.print(words)
            last = now

        yield report


def _small_or_cached(source: TextSource, tokenizer: Tokenizer, data: Untokenized) -> str:
    folder, limit = cached_at(source, tokenizer, data), data.auto_prepare_mb * 1e6
    if read_manifest(folder):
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

        preparing.prepare(source, tokenizer, folder, report)
    return folder
