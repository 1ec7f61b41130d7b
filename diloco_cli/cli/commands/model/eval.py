"""Measure a model's loss, perplexity and bits per byte. A run is measured on its own held-out sample, and any other
model on that of data=stdlib, unless you name a text. It takes overrides of data, train.seq_len and eval.tokens.

examples:
  diloco eval runs/mine
  diloco eval exported/ data=text data.paths=test.jsonl train.seq_len=512 eval.tokens=1e6
"""

import json

from diloco_cli.cli.arguments import ARCHITECTURE, CONFIG_DIR, DTYPE, JSON, OVERRIDES, SOURCE, TOKENIZER, Options, flag
from diloco_cli.cli.config.compose import amend_config, compose_spec
from diloco_cli.data import cache, files
from diloco_cli.data.corpus import Corpus, Tokens
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError, refuse
from diloco_cli.spec.architecture import length_problems
from diloco_cli.spec.validation import validate
from diloco_cli.weights.source import ModelSource, RunModel, open_source

_HELD_OUT = flag("--held-out", help="of the text that you name, take the held-out part only")
ARGUMENTS = SOURCE, OVERRIDES, CONFIG_DIR, _HELD_OUT, DTYPE, TOKENIZER, ARCHITECTURE, JSON
_LONGEST_DEFAULT = 1024


def run(options: Options) -> int:
    # Imported late, so that help does not wait for JAX.
    from diloco_cli.inference.loaded import load_model, tokenizer_for
    from diloco_cli.inference.scoring import score

    source = open_source(options.source, options.architecture)
    tokenizer = tokenizer_for(source, options.tokenizer)
    sample, what = _sample(source, tokenizer, options)
    length = sample.shape[1] - 1
    refuse(length_problems(source.model.architecture(), length, f"train.seq_len={length}"))
    result = score(load_model(source, options.dtype), tokenizer, source.model.architecture().vocab_size, sample)
    if options.json:
        print(json.dumps(result._asdict()))
    else:
        print(f"{result.tokens:,} tokens of {what}, in sequences of {result.seq_len}")
        print(
            f"loss {result.loss:.4f} nats per token, perplexity {result.perplexity:.2f}, "
            f"{result.bits_per_byte:.4f} bits per byte"
        )
    return 0


def _sample(source: ModelSource, tokenizer: Tokenizer, options: Options) -> tuple[Tokens, str]:
    keys = [text.lstrip("+").partition("=")[0] for text in options.overrides]
    if others := [
        key for key in keys if key not in ("data", "train.seq_len", "eval.tokens") and not key.startswith("data.")
    ]:
        raise InputError(*(f"{key} has no effect on an evaluation." for key in others))
    if {"data.tokenizer", "data.document_token"} & set(keys):
        raise InputError("An evaluation uses the model's own tokenizer. For a model that has none, use --tokenizer.")
    if isinstance(source, RunModel) and not keys:
        return source.run.read_held_out(), "the run's held-out sample"
    start = (
        source.spec
        if isinstance(source, RunModel)
        else compose_spec([f"train.seq_len={min(source.context, _LONGEST_DEFAULT)}"])
    )
    config = start.model_dump(mode="json")
    amend_config(config, options.overrides, options.config_dir)
    is_named = "data" in keys or "data.paths" in keys
    config["data"]["fingerprint"] = None if any(key.startswith("data") for key in keys) else start.data.fingerprint
    spec = validate(config)
    held_out = options.held_out or not is_named
    is_split_alike = (spec.train.seq_len, spec.data.held_out) == (start.train.seq_len, start.data.held_out)
    if isinstance(source, RunModel) and held_out and not is_split_alike:
        raise InputError(
            "With another train.seq_len or data.held_out, the held-out part would be text that the run trained on. "
            "Name a text of its own, with data=text data.paths=..."
        )
    data, _ = cache.provide(files.with_absolute_paths(spec.data), tokenizer)
    corpus = Corpus(data, spec.train.seq_len)
    if not len(sample := corpus.sample(spec.eval.tokens, held_out)):
        raise InputError(f"The text is too short for one sequence of train.seq_len={spec.train.seq_len}. Lower that.")
    what = ("the held-out part of " if held_out else "") + " and ".join(split.name for split in corpus.splits)
    return sample, what if is_named or isinstance(source, RunModel) else f"{what} (data=text names a text of yours)"
