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

from diloco_cli import wording
from diloco_cli.cli.arguments import CONFIG_DIR, JSON, TOP_CONFIG, Argument, Options, flag
from diloco_cli.cli.config.compose import compose_spec
from diloco_cli.errors import InputError, refuse
from diloco_cli.spec.data import SyntheticData
from diloco_cli.store.files.location import absolute, is_url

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
    if options.older_than is not None and ("prune" not in words or not options.older_than >= 0):
        raise InputError("--older-than takes 0 or more days, and has an effect only on `diloco cache prune`.")
    if options.force and "prune" not in words:
        raise InputError("--force has an effect only on `diloco cache prune`.")
    overrides = [text for text in options.overrides if text not in words]
    spec = compose_spec(overrides, options.config_dir, options.config_name, needed=())
    if isinstance(spec.data, SyntheticData):
        raise InputError("data=synthetic has no cache. Leave it out.")
    tokens = absolute(spec.data.cache)
    compiled = spec.compile_cache and absolute(spec.compile_cache)
    refuse(
        f"{each} is not on this machine. Use the bucket's own tools."
        for each in (tokens, compiled)
        if each and is_url(each)
    )

    from diloco_cli.launch.caches import survey  # late, so that a bad config is refused without waiting

    days = (options.older_than or 0) if "prune" in words else None
    entries = list(survey(Path(tokens), Path(compiled) if compiled else None, days, options.force))
    kept, freed = (sum(each.bytes for each in entries if each.removed == removed) for removed in (False, True))
    if options.json:
        print(json.dumps({"bytes": kept, "freed_bytes": freed, "entries": [each._asdict() for each in entries]}))
        return 0
    for each in entries:
        idle = f"last used {wording.span(max(0, time.time() - each.last_used))} ago"
        state = "removed" if each.removed else f"in use by {', '.join(each.used_by)}" if each.used_by else idle
        if each.only_copy_for and not each.removed:
            state += f"; the only copy for {', '.join(each.only_copy_for)}, so only `prune --force` removes it"
        elif each.text_is_lost and not each.removed:
            state += "; its text is gone or has changed, so only `prune --force` removes it"
        print(f"{wording.size(each.bytes):>9}  {each.folder}\n{'':11}{each.holds}; {state}")
    print(f"Freed {wording.size(freed)}. " * (days is not None) + f"The caches hold {wording.size(kept)}.")
    return 0
