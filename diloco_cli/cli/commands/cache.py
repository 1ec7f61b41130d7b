"""List what the token cache and the compile cache hold. `prune` removes all of it that is not in use and can be
made again.

examples:
  diloco cache
  diloco cache prune --older-than 30
  diloco cache prune data.cache=/scratch/tokens platform.compile_cache=null
"""

import json
import time
from pathlib import Path
from typing import TYPE_CHECKING

from diloco_cli import wording
from diloco_cli.cli.arguments import CONFIG_DIR, JSON, TOP_CONFIG, Argument, Options, flag
from diloco_cli.cli.config.compose import compose_spec
from diloco_cli.errors import InputError, refuse
from diloco_cli.spec.data import SyntheticData
from diloco_cli.store.files.location import absolute, is_url

if TYPE_CHECKING:
    from diloco_cli.launch.caches import CacheEntry

ARGUMENTS = (
    Argument("overrides", nargs="*", default=[], metavar="prune | key=value", help="the action, or where a cache is"),
    CONFIG_DIR,
    TOP_CONFIG,
    Argument("--older-than", type=float, metavar="DAYS", help="prune only what has not been used for this long"),
    flag("--force", help="also prune tokens whose text is gone or has changed; their runs then cannot resume"),
    JSON,
)


def run(options: Options) -> int:
    words = [text for text in options.overrides if "=" not in text]
    refuse(f"`diloco cache {word}` is not a command. Use list or prune." for word in set(words) - {"list", "prune"})
    prunes = "prune" in words
    if options.older_than is not None and not (prunes and options.older_than >= 0):
        raise InputError("--older-than takes 0 or more days, and has an effect only on `diloco cache prune`.")
    if options.force and not prunes:
        raise InputError("--force has an effect only on `diloco cache prune`.")
    token_cache, compile_cache = _caches([text for text in options.overrides if text not in words], options)

    from diloco_cli.launch.caches import survey  # late, so that a bad config is refused without waiting

    prune_after_days = (options.older_than or 0) if prunes else None
    entries = list(survey(token_cache, compile_cache, prune_after_days, options.force))
    kept = sum(entry.bytes for entry in entries if not entry.removed)
    freed = sum(entry.bytes for entry in entries if entry.removed)
    if options.json:
        print(json.dumps({"bytes": kept, "freed_bytes": freed, "entries": [entry._asdict() for entry in entries]}))
        return 0
    for entry in entries:
        print(f"{wording.size(entry.bytes):>9}  {entry.folder}\n{'':11}{entry.holds}; {_state(entry)}")
    freed_note = f"Freed {wording.size(freed)}. " if prunes else ""
    print(f"{freed_note}The caches hold {wording.size(kept)}.")
    return 0


def _caches(overrides: list[str], options: Options) -> tuple[Path, Path | None]:
    """Returns the folders of the token cache and of the compile cache, which must be on this machine."""
    spec = compose_spec(overrides, options.config_dir, options.config_name, needed=())
    if isinstance(spec.data, SyntheticData):
        raise InputError("data=synthetic has no cache. Leave it out.")
    tokens = absolute(spec.data.cache)
    compiled = spec.compile_cache and absolute(spec.compile_cache)
    urls = [place for place in (tokens, compiled) if place and is_url(place)]
    refuse(f"{url} is not on this machine. Use the bucket's own tools." for url in urls)
    return Path(tokens), Path(compiled) if compiled else None


def _state(entry: "CacheEntry") -> str:
    """Says whether an entry was removed, is in use or is idle, and what keeps a plain prune from removing it."""
    if entry.removed:
        return "removed"
    if entry.used_by:
        state = f"in use by {', '.join(entry.used_by)}"
    else:
        state = f"last used {wording.span(max(0, time.time() - entry.last_used))} ago"
    if entry.only_copy_for:
        state += f"; the only copy for {', '.join(entry.only_copy_for)}, so only `prune --force` removes it"
    elif entry.text_is_lost:
        state += "; its text is gone or has changed, so only `prune --force` removes it"
    return state
