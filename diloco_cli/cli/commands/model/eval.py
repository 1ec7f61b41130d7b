"""Measure a model's loss, perplexity and bits per byte. A run is measured on its own held-out sample, and any other
model on that of data=stdlib, unless you name a text. It takes overrides of data, train.seq_len and eval.tokens.
With --tasks, it scores lm-eval's tasks instead, and takes eval.fewshot, eval.task_limit and train.seq_len.

examples:
  diloco eval runs/mine
  diloco eval exported/ data=text data.paths=test.jsonl train.seq_len=512 eval.tokens=1e6
  diloco eval HuggingFaceTB/SmolLM2-135M-Instruct data=chat data.paths=test.jsonl
  diloco eval runs/mine 'data.eval_paths=[news.jsonl,code/]'
  diloco eval runs/mine --tasks hellaswag,tasks/mine.yaml eval.fewshot=5
"""

import json
from collections.abc import Sequence

from diloco_cli.cli.arguments import (
    ARCHITECTURE,
    CHECKPOINT,
    CONFIG_DIR,
    DTYPE,
    JSON,
    OVERRIDES,
    SOURCE,
    TOKENIZER,
    TRUST_CODE,
    Argument,
    Options,
    flag,
)
from diloco_cli.cli.commands.model.tasks import score_tasks
from diloco_cli.cli.config.compose import amend_config, compose_spec
from diloco_cli.cli.config.overrides import SEARCH_PATH_KEY, key_of
from diloco_cli.data import files
from diloco_cli.data.chat import marks
from diloco_cli.data.chat.template import read_template
from diloco_cli.data.corpus import Corpus
from diloco_cli.data.eval_sets import EvalSample, sample_of_corpus, sample_of_sets
from diloco_cli.data.preparation import cache
from diloco_cli.data.preparation.unused_settings import check_settings
from diloco_cli.data.sources import eval_sources
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError, refuse
from diloco_cli.report import sentences
from diloco_cli.spec.architecture import length_problems
from diloco_cli.spec.checks.changes import split_settings
from diloco_cli.spec.checks.validation import validate
from diloco_cli.spec.data import ConversationData, Data, PathData
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.cache_use import is_token_entry
from diloco_cli.store.personal import trust
from diloco_cli.weights.source import ModelSource, RunModel, open_source

_HELD_OUT = flag("--held-out", help="of the text that you name, take the held-out part only")
_TASKS = Argument("--tasks", metavar="TASK,...", help="names of lm-eval's tasks, YAML files, or folders of them")
ARGUMENTS = (
    SOURCE,
    OVERRIDES,
    CONFIG_DIR,
    _TASKS,
    _HELD_OUT,
    DTYPE,
    TOKENIZER,
    CHECKPOINT,
    ARCHITECTURE,
    TRUST_CODE,
    JSON,
)
_LONGEST_DEFAULT = 1024  # the most that train.seq_len defaults to, for a model that is not from a run
_ALLOWED_KEYS = "data", "train.seq_len", "eval.tokens"  # and any key inside `data`


def run(options: Options) -> int:
    # Imported late, so that help does not wait for JAX.
    from diloco_cli.inference.loaded import load_model, tokenizer_for
    from diloco_cli.inference.scoring import score

    source = open_source(options.source, options.architecture, options.checkpoint)
    tokenizer = tokenizer_for(source, options.tokenizer)
    if options.tasks is not None:
        return score_tasks(source, tokenizer, options)
    sample, description = _sample(source, tokenizer, options)
    length = sample.tokens.shape[1] - 1
    architecture = source.model.architecture()
    refuse(length_problems(architecture, length, f"train.seq_len={length}"))

    if marks.holds_pairs(sample.tokens):
        _evaluate_pairs(source, sample, description, options)
        return 0
    whole, sets = score(load_model(source, options.dtype), tokenizer, architecture.vocab_size, sample)
    if options.json:
        print(json.dumps(whole._asdict() | {"sets": {name: result._asdict() for name, result in sets.items()}}))
        return 0
    trained = "trained " if whole.tokens < sample.tokens[:, 1:].size else ""
    print(f"{whole.tokens:,} {trained}tokens of {description}, in sequences of {whole.seq_len}")
    by_label = {"": whole} | {f"  {name}: ": result for name, result in sets.items()}
    for label, result in by_label.items():
        print(
            f"{label}loss {result.loss:.4f} nats per token, perplexity {result.perplexity:.2f}, "
            f"{result.bits_per_byte:.4f} bits per byte"
        )
    return 0


def _evaluate_pairs(source: ModelSource, sample: EvalSample, description: str, options: Options) -> None:
    """Prints the loss and the metrics of the run's own objective."""
    from diloco_cli.inference.loaded import load_model
    from diloco_cli.inference.scoring import score_pairs

    if not isinstance(source, RunModel) or source.spec.objective.name == "next_token":
        raise InputError(
            f"Pairs are evaluated by the objective of a run that trained on some, and {source.name} is none. "
            "For its loss on one side, use data=chat with data.fields, such as data.fields=chosen."
        )
    spec = source.spec
    code = trust.imported_code(spec.model_dump(mode="json"))
    if "objective" in code:
        trust.require(code, source.name)
    model = load_model(source, options.dtype, with_reference=spec.objective.reference)
    result, pairs = score_pairs(model, spec, sample)
    if options.json:
        sets = {name: {"loss": loss} for name, loss in result.by_set.items()}
        print(json.dumps({"loss": result.loss, **result.metrics, "pairs": pairs, "sets": sets}))
    else:
        print(f"{pairs:,} pairs of {description}")
        print(f"loss {result.loss:.4f}{sentences.by_set(result.by_set)}{sentences.metrics(result.metrics)}")


def _sample(source: ModelSource, tokenizer: Tokenizer, options: Options) -> tuple[EvalSample, str]:
    """Returns the sequences to measure the model on, and some words that say what they are."""
    keys = _keys(options.overrides)
    if isinstance(source, RunModel) and not keys:
        return EvalSample(source.run.read_held_out(), source.spec.data.eval_sets), "the run's held-out sample"
    if isinstance(source, RunModel):
        start = source.spec
    else:
        start = compose_spec([f"train.seq_len={min(source.context, _LONGEST_DEFAULT)}"])
    spec = _amended(start, keys, options)
    data = files.with_absolute_paths(spec.data)
    seq_len = spec.train.seq_len
    vocab_size = source.model.architecture().vocab_size
    if isinstance(data, ConversationData) and data.template and "data.template" in keys:
        tokenizer.set_chat_template(read_template(data.template))

    sets = [text.name for text in eval_sources(data)] if isinstance(data, PathData) else []
    if sets:
        # Each is read as a text of its own, so that the training files are not needed.
        alone = data.model_copy(update={"paths": tuple(sets), "weights": (1,) * len(sets), "eval_paths": None})
        check_settings(alone, tokenizer, keys)
        folders = cache.provide(alone, tokenizer, vocab_size, seq_len).data.prepared
        return sample_of_sets(folders, seq_len, spec.eval.tokens), "data.eval_paths"

    is_named = "data" in keys or "data.paths" in keys
    held_out = options.held_out or not is_named
    needs_the_runs_split = isinstance(source, RunModel) and held_out
    if needs_the_runs_split:
        _check_same_split(start, spec)
    check_settings(data, tokenizer, keys)
    data = cache.provide(data, tokenizer, vocab_size, seq_len).data
    corpus = Corpus(data, seq_len)
    if needs_the_runs_split:
        _check_same_tokens(start, data, corpus)

    sample = sample_of_corpus(corpus, spec.eval.tokens, held_out)
    if not len(sample.tokens):
        raise InputError(f"The text is too short for one sequence of train.seq_len={seq_len}. Lower that.")
    part = "the held-out part of " if held_out else ""
    hint = "" if is_named or isinstance(source, RunModel) else " (data=text names a text of yours)"
    return sample, f"{part}{_names_of(corpus)}{hint}"


def _names_of(corpus: Corpus) -> str:
    return " and ".join(text.name for text in corpus.sources)


def _keys(overrides: Sequence[str]) -> list[str]:
    """Returns the keys that the overrides set. Raises InputError for those that an evaluation cannot use."""
    keys = [key for key in map(key_of, overrides) if key != SEARCH_PATH_KEY]
    unusable = [key for key in keys if key not in _ALLOWED_KEYS and not key.startswith("data.")]
    refuse(f"{key} has no effect on an evaluation." for key in unusable)
    if {"data.tokenizer", "data.document_token"} & set(keys):
        raise InputError("An evaluation uses the model's own tokenizer. For a model that has none, use --tokenizer.")
    if {"data.paths", "data.eval_paths"} <= set(keys):
        raise InputError("data.paths has no effect on an evaluation of data.eval_paths. Name only one of them.")
    return keys


def _amended(start: RunSpec, keys: Sequence[str], options: Options) -> RunSpec:
    """Returns the spec with the overrides. Of `data.paths` and `data.eval_paths`, the one that is named wins."""
    config = start.model_dump(mode="json")
    names_sets = "data.eval_paths" in keys
    overrides = options.overrides
    if names_sets and "data" not in keys and "eval_paths" not in config["data"]:
        overrides = ["data=text", *overrides]  # the present kind of data cannot name files
    amend_config(config, overrides, options.config_dir)
    data = config["data"]
    if names_sets and data.get("eval_paths"):
        data |= {"paths": data["eval_paths"], "weights": None}
    elif "data.paths" in keys and "eval_paths" in data:
        data["eval_paths"] = None
    if {"data.paths", "data.eval_paths", "data.weights"} & set(keys) and "data.stages" not in keys and "stages" in data:
        data["stages"] = []
    data["fingerprint"] = None if any(key.startswith("data") for key in keys) else start.data.fingerprint
    return validate(config)


def _check_same_tokens(run: RunSpec, data: Data, corpus: Corpus) -> None:
    """Raises InputError unless the corpus is the run's, or some of its sources."""
    cache_entries = set(filter(is_token_entry, run.data.prepared))  # an entry of the cache never changes its tokens
    is_same_corpus = corpus.fingerprint == run.data.fingerprint
    is_part_of_it = bool(data.prepared) and cache_entries >= set(data.prepared)
    if not (is_same_corpus or is_part_of_it):
        raise InputError(
            f"The tokens of {_names_of(corpus)} are not those that the run was "
            "split on, so their held-out part may be text that it trained on. Leave out the data settings to use the "
            "run's own sample, or name a text that it has not seen with data.eval_paths=..."
        )


def _check_same_split(run: RunSpec, spec: RunSpec) -> None:
    if split_settings(spec) != split_settings(run):
        raise InputError(
            "With these settings, the held-out part would be text that the run trained on: the split depends on "
            f"{' and '.join(split_settings(run))}. Name a text of its own, with data.eval_paths=..."
        )
