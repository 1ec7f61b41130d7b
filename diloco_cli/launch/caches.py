"""What the token and compile caches hold, and removing what no run needs."""

import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from diloco_cli.data import files, sources
from diloco_cli.data.manifest import MANIFEST, read_manifest
from diloco_cli.data.preparation.cache import entry_name
from diloco_cli.data.preparation.encoders import encoder_for
from diloco_cli.data.preparation.preparing import WORK_FILE
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import DilocoError, InputError, StorageError
from diloco_cli.launch.status import is_live
from diloco_cli.spec.data import ChatData, SyntheticData
from diloco_cli.store import cache_use
from diloco_cli.store.directory import RunDirectory

# The folders are the user's choice, so only what has one of these names is ever removed.
_COMPILED = re.compile(r".+-[0-9a-f]{64}-(cache|atime)|xla_gpu_\w+_cache_(dir|file)|programs/.+-[0-9a-f]{32}")
_PREPARED = re.compile(
    rf"\.*({WORK_FILE.pattern}|(manifest|unfinished|tokenizer|tokenizer_config)\.json|chat_template\.jinja"
    r"|lock|in-use|sources|run-\w+)(\.[0-9a-f]+)*"  # a file that was being written has such an ending
)
_DAY_SECONDS = 86400


class CacheEntry(NamedTuple):
    """Describes one folder of prepared tokens, or the whole compile cache."""

    cache: str  # "tokens" or "compile"
    folder: str
    holds: str
    bytes: int
    last_used: float
    used_by: list[str]  # live runs, or a process
    only_copy_for: list[str]  # runs that could not make these tokens again
    text_is_lost: bool  # the text that the tokens were made from is gone or has changed
    removed: bool


def survey(tokens: Path, compiled: Path | None, prune_after_days: float | None, force: bool) -> Iterator[CacheEntry]:
    """Yields the entries of the token cache, and then the compile cache.

    With a number of days, it also removes the entries that are not in use and have been idle for that long. Tokens that
    could not be made again are removed only with `force`.
    """
    found = [("tokens", folder) for folder in sorted(tokens.glob("*")) if _holds_tokens(folder)]
    if compiled and compiled.is_dir():
        found.append(("compile", compiled))
    for cache, folder in found:
        try:
            with cache_use.alone_with(folder) as is_free:
                yield _entry(cache, folder, is_free, prune_after_days, force)
        except OSError as error:
            raise StorageError(folder, error) from None


def _holds_tokens(folder: Path) -> bool:
    """Returns whether the folder is an entry of the token cache, and has nothing else in it."""
    is_entry = folder.is_dir() and not folder.is_symlink() and cache_use.is_token_entry(str(folder))
    return is_entry and all(_PREPARED.fullmatch(path.name) for path in folder.iterdir())


def _programs_in(folder: Path) -> list[Path]:
    """Returns the paths in the compile cache that JAX or diloco have written."""
    paths = *folder.glob("*"), *folder.glob("programs/*")
    return [path for path in paths if _COMPILED.fullmatch(path.relative_to(folder).as_posix())]


def _entry(cache: str, folder: Path, is_free: bool, prune_after_days: float | None, force: bool) -> CacheEntry:
    """Describes one entry, and removes it if `survey`'s rules say so. It `is_free` if no process holds it."""
    is_of_tokens = cache == "tokens"
    contents = [folder] if is_of_tokens else _programs_in(folder)
    holds = _describe_tokens(folder) if is_of_tokens else "compiled programs"
    size = sum(_bytes_in(path) for path in contents)

    claims = cache_use.claims(folder)
    last_used = cache_use.last_used(folder)
    used_by = [run for run in claims.values() if _may_be_live(run)]
    if not used_by and not is_free:
        used_by = ["a running command"]
    idle_seconds = max(0, time.time() - last_used)
    is_due = prune_after_days is not None and idle_seconds >= prune_after_days * _DAY_SECONDS

    is_prepared = is_of_tokens and (folder / MANIFEST).exists()
    only_copy_for = [run for run in claims.values() if is_prepared and _cannot_make_again(run, folder)]
    text_is_lost = is_prepared and _is_text_lost(folder)
    is_only_copy = text_is_lost or bool(only_copy_for)

    removed = is_due and not used_by and (force or not is_only_copy)
    if removed:
        if is_of_tokens:
            _remove(folder / MANIFEST)  # a manifest must go before the tokens that it vouches for
        for path in (*claims, *contents):
            _remove(path)
    return CacheEntry(cache, str(folder), holds, size, last_used, used_by, only_copy_for, text_is_lost, removed)


def _bytes_in(path: Path) -> int:
    files_in_path = path.rglob("*") if path.is_dir() else [path]
    return sum(file.lstat().st_size for file in files_in_path)


def _describe_tokens(folder: Path) -> str:
    try:
        manifest = read_manifest(str(folder))
    except InputError:
        return "tokens that this version cannot read"
    return f"{manifest.source}, with the tokenizer {manifest.tokenizer}" if manifest else "an unfinished preparation"


def _may_be_live(directory: str) -> bool:
    """Returns whether the run in that directory may still be using its caches.

    A run on a cluster, or one started by hand, counts until it has ended. One that cannot be read counts too.
    """
    try:
        run = RunDirectory(directory)
        has_spec = bool((run.path / "spec.yaml").read(0, 1))
        if not has_spec or run.read_summary():
            return False
        spec = run.read_settings()
        return not spec.is_on_this_machine or is_live(run, spec)
    except DilocoError:
        return True


def _is_text_lost(folder: Path) -> bool:
    """Returns whether the files that these tokens were made from are gone or have changed."""
    try:
        listings = cache_use.recorded_sources(folder) or {}
        return any(files.digest(files.expand(pattern)) != digest for pattern, digest in listings.items())
    except DilocoError:
        return True


def _cannot_make_again(directory: str, folder: Path) -> bool:
    """Says whether the run in that directory uses these tokens, and its text would no longer give them."""
    run = RunDirectory(directory)
    try:
        # The run may have been moved. Then only the entry's own record can tell, and an earlier version left none.
        is_unknown = cache_use.recorded_sources(folder) is None
        if not run.exists:
            return is_unknown
        spec = run.read_settings()
        data = spec.data
        used = {Path(prepared).name for prepared in data.prepared + data.eval_prepared}
        if isinstance(data, SyntheticData) or folder.name not in used:
            return is_unknown
        if isinstance(data, ChatData) and data.encoder_version == 1:
            return True
        tokenizer = Tokenizer.of_run(run)
        encoder = encoder_for(data, tokenizer, spec.train.seq_len)
        texts = sources.sources(data) + sources.eval_sources(data)
    except DilocoError:
        return True
    return folder.name not in {entry_name(text, encoder, data) for text in texts}


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
