"""Tokenize a corpus once, and show what was understood of it. After an interruption, the same command goes on.

examples:
  diloco data prepare data=text data.paths='crawl/*.jsonl.zst' data.tokenizer=openai-community/gpt2
  diloco data prepare data=text data.paths=corpus/ --out gs://bucket/tokens
  diloco data prepare data=text data.paths=s3://bucket/corpus --out s3://bucket/tokens --ray auto
  diloco data prepare data=text data.paths=corpus/ --out tokens/ --part $SLURM_ARRAY_TASK_ID/64
  diloco data prepare +experiment=chat_lora data.paths=chats.jsonl
  diloco data prepare data=tokens data.paths=train.bin data.tokenizer=openai-community/gpt2 --json
"""

import json
import re
import shlex
from typing import TYPE_CHECKING, Any

from diloco_cli.cli.arguments import COMPOSING, CONFIG_NAME, JSON, Argument, Options
from diloco_cli.cli.config.compose import compose_spec
from diloco_cli.cli.config.overrides import quoted
from diloco_cli.errors import InputError
from diloco_cli.spec.data import Data, stages_of, weights_of

if TYPE_CHECKING:
    from diloco_cli.data.preparation.contents import Contents

ARGUMENTS = (
    Argument("action", metavar="prepare", help="the only action there is"),
    *COMPOSING,
    Argument("-o", "--out", metavar="DIR", help="a folder or URL; without it, under data.cache"),
    Argument(
        "--part", metavar="I/N", help="do only the Ith of N shares, counted from 0; without it, finish the folder"
    ),
    Argument("--ray", metavar="ADDRESS", help="tokenize on this Ray cluster; auto: the one that this machine is in"),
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
    share = _share(options)

    # Imported late, so that a bad config is refused without waiting for them.
    from diloco_cli.data.preparation.contents import describe
    from diloco_cli.data.preparation.corpus_preparation import CorpusPreparation

    preparation = CorpusPreparation(spec.data, spec.train.seq_len, options.out)
    if share:
        done, parts = preparation.do_share(*share)
        sentence = f"Parts in this share: {done:,} of {parts:,}. After all shares, run the command without --part."
        print(json.dumps({"parts": done, "all_parts": parts}) if options.json else sentence)
        return 0

    training, held_out = preparation.finish(options.ray)
    overrides = _overrides(training, held_out, spec.data)
    if training[0].manifest.counts.pairs and spec.objective.name == "next_token":
        overrides.append("objective=dpo")
    if options.json:
        print(json.dumps(_as_json(training, held_out) | {"overrides": overrides}))
        return 0

    print(*describe(training, held_out), sep="\n")
    print(f"Fingerprint: {', '.join(contents.manifest.fingerprint for contents in training)}.")
    print(f"To train on it: diloco train {shlex.join(dict.fromkeys([*_not_about_data(options), *overrides]))}")
    return 0


def _share(options: Options) -> tuple[int, int] | None:
    """Returns the two numbers of --part, if it is given."""
    if options.part is None:
        return None
    if options.ray:
        raise InputError("--part and --ray are two ways to share the work. Use one of them.")
    numbers = re.fullmatch(r"([0-9]+)/([0-9]+)", options.part)
    if not numbers or int(numbers[1]) >= int(numbers[2]):
        raise InputError(f"--part {options.part} must be I/N, with I from 0 to N - 1, such as 0/8.")
    return int(numbers[1]), int(numbers[2])


def _not_about_data(options: Options) -> list[str]:
    """Returns those of the command's arguments that a run on these tokens needs too, such as the experiment."""
    arguments = []
    if options.config_dir:
        arguments.append(f"--config-dir={options.config_dir}")
    if options.config_name != CONFIG_NAME:
        arguments.append(f"--config-name={options.config_name}")
    return arguments + [text for text in options.overrides if not re.match(r"[+~]*data[.=]", text)]


def _overrides(training: "list[Contents]", held_out: "list[Contents]", data: Data) -> list[str]:
    """Returns the overrides with which a run trains on the prepared tokens."""
    lists = {
        "paths": [_as_element(contents.folder) for contents in training],
        "weights": [str(weight) for weight in weights_of(data) or ()],
        "stages": [
            f"{{at_share:{stage.at_share},weights:[{','.join(map(str, stage.weights))}]}}" for stage in stages_of(data)
        ],
        "eval_paths": [_as_element(contents.folder) for contents in held_out],
    }
    overrides = ["data=tokens"]
    overrides += [f"data.{key}=[{','.join(values)}]" for key, values in lists.items() if values]
    seq_len = training[0].manifest.seq_len
    if seq_len:
        overrides.append(f"train.seq_len={seq_len}")
    return overrides


def _as_element(folder: str) -> str:
    """Returns a folder as it stands in a list. Only an unusual one gets quotes, which a shell's own make unreadable."""
    is_plain = re.fullmatch(r"/[\w/.-]+", folder, re.ASCII)
    return folder if is_plain else quoted(folder)


def _as_json(training: "list[Contents]", held_out: "list[Contents]") -> dict[str, Any]:
    rows = [contents.as_json() for contents in training]
    eval_rows = [contents.as_json() for contents in held_out]
    totals = {key: sum(row[key] for row in rows) for key in _TOTALS}
    fingerprint = "+".join(row["fingerprint"] for row in rows)
    return totals | {"fingerprint": fingerprint, "sources": rows, "eval_sources": eval_rows}
