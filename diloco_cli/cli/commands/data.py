"""Tokenize a corpus once, and show what was understood of it. After an interruption, the same command goes on.

examples:
  diloco data prepare data=text data.paths='crawl/*.jsonl.zst' data.tokenizer=openai-community/gpt2
  diloco data prepare data=text data.paths=corpus/ --out gs://bucket/tokens
  diloco data prepare +experiment=chat_lora data.paths=chats.jsonl
  diloco data prepare data=tokens data.paths=train.bin data.tokenizer=openai-community/gpt2 --json
"""

import functools
import json
import posixpath
import re
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from diloco_cli.cli.arguments import COMPOSING, CONFIG_NAME, JSON, Argument, Options
from diloco_cli.cli.config.compose import compose_spec
from diloco_cli.cli.config.overrides import quoted
from diloco_cli.errors import InputError
from diloco_cli.spec.data import SyntheticData, weights_of
from diloco_cli.store.files.location import absolute

if TYPE_CHECKING:
    from diloco_cli.data.preparation.contents import Contents

ARGUMENTS = (
    Argument("action", metavar="prepare", help="the only action there is"),
    *COMPOSING,
    Argument("-o", "--out", metavar="DIR", help="a folder or URL; without it, under data.cache"),
    JSON,
)
_TOTALS = (
    *("files", "documents", "empty_documents", "bad_records", "tokens"),
    *("cut_conversations", "dropped_conversations", "trained_tokens"),
)


def run(options: Options) -> int:
    if options.action != "prepare":
        raise InputError("`diloco data` has one command: `diloco data prepare`.")
    spec = compose_spec(options.overrides, options.config_dir, options.config_name, needed=("data",))

    # Imported late, so that a bad config is refused without waiting for them.
    from diloco_cli.data import files, sources
    from diloco_cli.data.preparation import cache, contents, losses, preparing
    from diloco_cli.data.preparation.progress_bar import progress_bar
    from diloco_cli.data.preparation.unused_settings import check_settings
    from diloco_cli.data.shards import TokenShards

    data = files.with_absolute_paths(spec.data)
    if isinstance(data, SyntheticData):
        raise InputError(f"data={data.name} needs no preparing. Use data=text, data=chat or data=hf.")
    tokenizer = cache.tokenizer_of(data)
    check_settings(data, tokenizer)
    encoder = cache.encoder_for(data, tokenizer, spec.train.seq_len)
    of_training = sources.sources(data, tokenizer)
    found = of_training + sources.eval_sources(data, tokenizer)
    prepared = []
    if options.out and not any(source.parts for source in found):
        raise InputError(f"--out has no effect: {found[0].name} is prepared already.")
    for number, source in enumerate(found):
        if options.out and source.parts:
            folder = posixpath.join(absolute(options.out), str(number)) if len(found) > 1 else absolute(options.out)
        else:
            folder = cache.cached_at(source, encoder, data)
        if source.parts:
            with progress_bar(source) as report:
                preparing.prepare(source, encoder, folder, report, check=functools.partial(losses.check, data))
        prepared.append(contents.Contents.of(TokenShards(folder), source, tokenizer))
    training = prepared[: len(of_training)]
    held_out = prepared[len(of_training) :]
    overrides = _overrides(training, held_out, weights_of(data))
    if options.json:
        print(json.dumps(_as_json(training, held_out) | {"overrides": overrides}))
    else:
        print(*contents.describe(training, held_out), sep="\n")
        print(f"Fingerprint: {', '.join(each.manifest.fingerprint for each in training)}.")
        print(f"To train on it: diloco train {shlex.join([*_not_about_data(options), *overrides])}")
    return 0


def _not_about_data(options: Options) -> list[str]:
    """Those of the command's arguments that a run on these tokens needs too, such as the experiment."""
    folder = [f"--config-dir={options.config_dir}"] if options.config_dir else []
    name = [f"--config-name={options.config_name}"] if options.config_name != CONFIG_NAME else []
    return [*folder, *name, *(text for text in options.overrides if not re.match(r"[+~]*data[.=]", text))]


def _overrides(training: "list[Contents]", held_out: "list[Contents]", weights: Sequence[float] | None) -> list[str]:
    lists = {
        "paths": [quoted(each.folder) for each in training],
        "weights": list(map(str, weights or ())),
        "eval_paths": [quoted(each.folder) for each in held_out],
    }
    seq_len = training[0].manifest.seq_len
    length = [f"train.seq_len={seq_len}"] if seq_len else []
    return ["data=tokens", *(f"data.{key}=[{','.join(values)}]" for key, values in lists.items() if values), *length]


def _as_json(training: "list[Contents]", held_out: "list[Contents]") -> dict[str, Any]:
    rows = [each.as_json() for each in training]
    totals = {key: sum(row[key] for row in rows) for key in _TOTALS}
    fingerprint = "+".join(row["fingerprint"] for row in rows)
    return totals | {"fingerprint": fingerprint, "sources": rows, "eval_sources": [each.as_json() for each in held_out]}
