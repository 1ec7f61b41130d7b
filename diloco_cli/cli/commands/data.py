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
from diloco_cli.spec.run import RunSpec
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
    "files",
    "documents",
    "empty_documents",
    "bad_records",
    "tokens",
    "cut_conversations",
    "dropped_conversations",
    "trained_tokens",
)


def run(options: Options) -> int:
    if options.action != "prepare":
        raise InputError("`diloco data` has one command: `diloco data prepare`.")
    spec = compose_spec(options.overrides, options.config_dir, options.config_name, needed=("data",))
    training, held_out = _prepare(spec, options.out)
    overrides = _overrides(training, held_out, weights_of(spec.data))
    if training[0].manifest.counts.pairs and spec.objective.name == "next_token":
        overrides.append("objective=dpo")
    if options.json:
        print(json.dumps(_as_json(training, held_out) | {"overrides": overrides}))
        return 0

    from diloco_cli.data.preparation.contents import describe

    print(*describe(training, held_out), sep="\n")
    print(f"Fingerprint: {', '.join(contents.manifest.fingerprint for contents in training)}.")
    print(f"To train on it: diloco train {shlex.join(dict.fromkeys([*_not_about_data(options), *overrides]))}")
    return 0


def _prepare(spec: RunSpec, out: str | None) -> "tuple[list[Contents], list[Contents]]":
    """Tokenizes each source, into `out` or else the cache. Returns the contents for training and for evaluation."""
    # Imported late, so that a bad config is refused without waiting for them.
    from diloco_cli.data import files, sources
    from diloco_cli.data.preparation import cache, contents, losses, preparing
    from diloco_cli.data.preparation.progress_bar import progress_bar
    from diloco_cli.data.preparation.unused_settings import check_settings
    from diloco_cli.data.shards import TokenShards

    data = files.with_absolute_paths(spec.data)
    if isinstance(data, SyntheticData):
        raise InputError(f"data={data.name} needs no preparing. Use data=text, data=chat, data=preferences or data=hf.")
    tokenizer = cache.tokenizer_of(data)
    check_settings(data, tokenizer)
    encoder = cache.encoder_for(data, tokenizer, spec.train.seq_len)
    training_sources = sources.sources(data, tokenizer)
    all_sources = training_sources + sources.eval_sources(data, tokenizer)
    if out and not any(source.parts for source in all_sources):  # a source without parts is a folder of tokens
        raise InputError(f"--out has no effect: {all_sources[0].name} is prepared already.")

    prepared = []
    for number, source in enumerate(all_sources):
        if out and source.parts:
            folder = posixpath.join(absolute(out), str(number)) if len(all_sources) > 1 else absolute(out)
        else:
            folder = cache.cached_at(source, encoder, data)
        if source.parts:
            with progress_bar(source) as report:
                preparing.prepare(source, encoder, folder, report, check=functools.partial(losses.check, data))
        prepared.append(contents.Contents.of(TokenShards(folder), source, tokenizer))
    return prepared[: len(training_sources)], prepared[len(training_sources) :]


def _not_about_data(options: Options) -> list[str]:
    """Returns those of the command's arguments that a run on these tokens needs too, such as the experiment."""
    arguments = []
    if options.config_dir:
        arguments.append(f"--config-dir={options.config_dir}")
    if options.config_name != CONFIG_NAME:
        arguments.append(f"--config-name={options.config_name}")
    return arguments + [text for text in options.overrides if not re.match(r"[+~]*data[.=]", text)]


def _overrides(training: "list[Contents]", held_out: "list[Contents]", weights: Sequence[float] | None) -> list[str]:
    """Returns the overrides with which a run trains on the prepared tokens."""
    lists = {
        "paths": [quoted(contents.folder) for contents in training],
        "weights": [str(weight) for weight in weights or ()],
        "eval_paths": [quoted(contents.folder) for contents in held_out],
    }
    overrides = ["data=tokens"]
    overrides += [f"data.{key}=[{','.join(values)}]" for key, values in lists.items() if values]
    seq_len = training[0].manifest.seq_len
    if seq_len:
        overrides.append(f"train.seq_len={seq_len}")
    return overrides


def _as_json(training: "list[Contents]", held_out: "list[Contents]") -> dict[str, Any]:
    rows = [contents.as_json() for contents in training]
    eval_rows = [contents.as_json() for contents in held_out]
    totals = {key: sum(row[key] for row in rows) for key in _TOTALS}
    fingerprint = "+".join(row["fingerprint"] for row in rows)
    return totals | {"fingerprint": fingerprint, "sources": rows, "eval_sources": eval_rows}
