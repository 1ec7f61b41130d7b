"""Tokenize a corpus once. If it is interrupted, the same command goes on from the last whole shard.

examples:
  diloco data prepare data=text data.paths='crawl/*.jsonl.zst' data.tokenizer=openai-community/gpt2
  diloco data prepare data=text data.paths=corpus/ --out gs://bucket/tokens
"""

import posixpath
import shlex

from diloco_cli.cli.arguments import COMPOSING, Argument, Options
from diloco_cli.cli.config.compose import compose_spec, quoted
from diloco_cli.errors import InputError
from diloco_cli.spec.data import Untokenized, weights_of
from diloco_cli.store.location import absolute

ARGUMENTS = (
    Argument("action", metavar="prepare", help="the only action there is"),
    *COMPOSING,
    Argument("-o", "--out", metavar="DIR", help="a folder or URL; without it, under data.cache"),
)


def run(options: Options) -> int:
    if options.action != "prepare":
        raise InputError("`diloco data` has one command: `diloco data prepare`.")
    spec = compose_spec(options.overrides, options.config_dir, options.config_name, needed=("data",))

    # Imported late, so that a bad config is refused without waiting for them.
    from diloco_cli.data import cache, files, preparing
    from diloco_cli.data.sources import sources

    if not isinstance(data := files.with_absolute_paths(spec.data), Untokenized):
        raise InputError(f"data={data.name} needs no preparing. Use data=text or data=hf.")
    found, tokenizer, folders = sources(data), cache.tokenizer_of(data), []
    for number, source in enumerate(found):
        folder = absolute(options.out) if options.out else cache.cached_at(source, tokenizer, data)
        folders.append(posixpath.join(folder, str(number)) if options.out and len(found) > 1 else folder)
        with cache.progress_bar(source) as report:
            manifest = preparing.prepare(source, tokenizer, folders[-1], report)
        print(f"{source.name}\n  {cache.describe(manifest)} Fingerprint: {manifest.fingerprint}.")
    overrides = ["data=tokens", f"data.paths=[{','.join(map(quoted, folders))}]"]
    overrides += [f"data.weights=[{','.join(map(str, weights))}]"] if (weights := weights_of(data)) else []
    print(f"To train on it: diloco train {shlex.join(overrides)}")
    return 0
