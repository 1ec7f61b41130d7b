"""What `auto` stands for in the keys that follow from the model's size, and from whether it is pretrained.

Those are the optimizer, its betas and warm-up, a pretrained model's rate, the sequence length and the tokenizer. They
are filled in before the config is validated. `plan.recipe` has the keys that follow from the run's length.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import ValidationError

from diloco_cli.plan.recipe import RECIPE_KEYS
from diloco_cli.spec.algorithm import TARGET, Muon, Optimizer
from diloco_cli.spec.architecture import Architecture
from diloco_cli.spec.data import BYTES
from diloco_cli.spec.dotted_keys import flatten
from diloco_cli.spec.keys import AUTO
from diloco_cli.spec.platforms import UNSET
from diloco_cli.spec.sections import Model
from diloco_cli.spec.weights import parameters_in, weights_of

if TYPE_CHECKING:
    from diloco_cli.weights.source import ModelSource

Values = dict[str, Any]


class _Size(NamedTuple):
    """The recipe for models up to some size."""

    parameters: float  # it holds for models with fewer than this
    pretrained_lr: float
    lora_lr: float
    seq_len: int


# Customary values, and not tuned ones. Muon takes the same rates, since its steps are scaled to AdamW's.
_SIZES = (
    _Size(5e8, pretrained_lr=1e-4, lora_lr=2e-3, seq_len=2048),
    _Size(2e9, pretrained_lr=5e-5, lora_lr=5e-4, seq_len=2048),
    _Size(2e10, pretrained_lr=2e-5, lora_lr=2e-4, seq_len=4096),
    _Size(math.inf, pretrained_lr=1e-5, lora_lr=1e-4, seq_len=4096),
)
_PREFERENCE_LR_DIVISOR = 20  # which gives TRL's rates for a model of 8B parameters
_USUAL_BETAS = {"b1": 0.9, "b2": 0.95}
_USUAL_WEIGHT_DECAY = 0.1
_NEW_WARMUP_SHARE = 0.02
_PRETRAINED_WARMUP_SHARE = 0.05

_TOY_PARAMETERS = 10_000_000  # without the embeddings, so that a toy stays one with any tokenizer
_TOY_SEQ_LEN = 64
_TOY_ADAMW = {"b1": 0.7, "b2": 0.99, "warmup_share": 0.15}  # tuned on runs of a few hundred steps

_DEFAULT_TOKENIZER = "default_tokenizer"  # a key of a preset's file, which is no part of its architecture
_LARGEST_BYTE_VOCABULARY = 1024  # with any padding


def fill_in(values: Values, source: "ModelSource | None", reads_text: bool, problems: list[str]) -> Values:
    """Replaces each `auto` in `values`, and returns what it has chosen, by dotted key.

    Unless the command `reads_text`, no tokenizer is fetched, and a model that has none is no problem.
    """
    presets_tokenizer = _section(values, "model").pop(_DEFAULT_TOKENIZER, None)
    architecture = _architecture(values)
    weights = weights_of(architecture) if architecture else ()
    parameters = parameters_in(weights)
    is_toy = sum(weight.size for weight in weights if not weight.is_embedding) < _TOY_PARAMETERS
    size = next(size for size in _SIZES if parameters < size.parameters)

    _choose_optimizer(values, _best_optimizer(values, source))
    recipe = _optimizer_recipe(values, source, size, is_toy)
    longest = source.context if source and not is_toy else getattr(architecture, "positions", None)
    recipe["train.seq_len"] = min(_TOY_SEQ_LEN if is_toy else size.seq_len, longest or math.inf)
    chosen = _replace_auto(values, recipe)

    data = _section(values, "data")
    holds_ids = data.get("name") == "tokens"
    if source and not holds_ids and data.get("tokenizer", "") is None:
        data["tokenizer"] = AUTO
    if data.get("tokenizer") != AUTO:
        return chosen
    tokenizer: str | None
    if holds_ids:
        tokenizer = None
    elif source:
        tokenizer = source.tokenizer_name
        if reads_text and not source.has_tokenizer:
            problems.append(
                f"init.source={source.name} has no tokenizer, and a model must be trained on with its own "
                "tokenizer. Name that with data.tokenizer=..."
            )
    elif architecture is None or architecture.vocab_size <= _LARGEST_BYTE_VOCABULARY:
        tokenizer = BYTES
    else:
        tokenizer = presets_tokenizer or (BYTES if is_toy else UNSET)
        if reads_text and tokenizer == UNSET:
            problems.append(
                f"data.tokenizer=auto finds no tokenizer for model.vocab_size={architecture.vocab_size}, since the "
                f"model's file has no {_DEFAULT_TOKENIZER}. Name one with data.tokenizer=..., which may be bytes."
            )
    return chosen | _replace_auto(values, {"data.tokenizer": tokenizer})


def _choose_optimizer(values: Values, name: str) -> None:
    """Makes `optimizer=auto` that optimizer. Its file has the keys of Muon, and those of AdamW are among them."""
    optimizer = _section(values, "optimizer")
    if optimizer.get("name") != AUTO:
        return
    optimizer["name"] = name
    if name != "muon" and optimizer.get("momentum") == AUTO:
        del optimizer["momentum"]


def _best_optimizer(values: Values, source: "ModelSource | None") -> str:
    """Returns Muon for a new model. A pretrained one is best tuned with the optimizer that trained it."""
    if _is_plug_in(values):  # it takes the optimizer's keys as its arguments, and those are then AdamW's
        return "adamw"
    if not source:
        return "muon"
    earlier = _optimizer_of_run(values, source)
    return "muon" if isinstance(earlier, Muon) else "adamw"


def _optimizer_recipe(values: Values, source: "ModelSource | None", size: _Size, is_toy: bool) -> Values:
    """Returns what `auto` stands for in the optimizer's keys and in `init.default_lr`, by dotted key."""
    optimizer = _USUAL_BETAS | {"warmup_share": _PRETRAINED_WARMUP_SHARE if source else _NEW_WARMUP_SHARE}
    if is_toy and _section(values, "optimizer").get("name") != "muon":
        optimizer = dict(_TOY_ADAMW)
    if source or _is_plug_in(values):
        optimizer["weight_decay"] = _USUAL_WEIGHT_DECAY
    default_lr = size.lora_lr if _has_adapter(values) else size.pretrained_lr
    if _section(values, "objective").get("name") == "dpo" or _section(values, "data").get("name") == "preferences":
        default_lr /= _PREFERENCE_LR_DIVISOR
    if source:
        wanted_lr = _section(values, "init").get("default_lr")
        rate = _rate_for_source(values, source, default_lr if wanted_lr == AUTO else wanted_lr, is_toy)
        if rate:
            optimizer["lr"] = rate
    return {f"optimizer.{key}": value for key, value in optimizer.items()} | {"init.default_lr": default_lr}


def keep_stored(values: Values, stored: Mapping[str, Any]) -> None:
    """Replaces each `auto` in a stored run's config with the value that the run has. `stored` has dotted keys."""
    _section(values, "model").pop(_DEFAULT_TOKENIZER, None)
    _choose_optimizer(values, stored["optimizer.name"])
    # These serve for keys that the run lacks, as when an evaluation reads text and the run read token ids.
    kept: Values = {f"optimizer.{key}": value for key, value in _TOY_ADAMW.items()}
    kept |= {"init.default_lr": None, "train.seq_len": _TOY_SEQ_LEN, "data.tokenizer": BYTES}
    kept |= {key: stored[key] for key in (*kept, *RECIPE_KEYS) if stored.get(key) is not None}
    _replace_auto(values, kept)


def fill_in_stand_ins(rehearsal: Values) -> None:
    """Makes the small models of a rehearsal read bytes, unless it names a tokenizer."""
    for key in ("model", "model_with_experts"):
        _section(rehearsal, key).pop(_DEFAULT_TOKENIZER, None)
    _replace_auto(rehearsal, {"data.tokenizer": BYTES})


def _rate_for_source(values: Values, source: "ModelSource", default_lr: object, is_toy: bool) -> float | None:
    """Returns the learning rate for a run that starts from `source`, or None for that of a new model.

    `default_lr` is the value of `init.default_lr`, which may be null or invalid. An earlier run is not continued at a
    higher rate than it had, and a toy's at that very rate.
    """
    from diloco_cli.weights.source import RunModel  # slow to import

    rates = []
    is_usable = not (is_toy and isinstance(source, RunModel))
    if is_usable and isinstance(default_lr, int | float) and default_lr > 0:
        rates.append(default_lr)
    earlier = _optimizer_of_run(values, source)
    if earlier:
        rates.append(earlier.lr)
    return min(rates, default=None)


def _optimizer_of_run(values: Values, source: "ModelSource") -> Optimizer | None:
    """Returns the optimizer of a source that is an earlier run, unless only one of the two runs has an adapter.

    How an adapter was trained says nothing about all weights, nor the other way round.
    """
    from diloco_cli.weights.source import RunModel  # slow to import

    if isinstance(source, RunModel) and source.spec.has_adapter == _has_adapter(values):
        return source.spec.optimizer
    return None


def _is_plug_in(values: Values) -> bool:
    return TARGET in _section(values, "optimizer")


def _has_adapter(values: Values) -> bool:
    return _section(values, "adapter").get("name") == "lora"


def _architecture(values: Values) -> Architecture | None:
    """Returns the config's architecture, or None for an invalid model, whose problems validation reports."""
    try:
        return Model.model_validate(values.get("model")).architecture()
    except ValidationError:
        return None


def _replace_auto(values: Values, recipe: Values) -> Values:
    """Sets those keys of the recipe that are `auto` in `values`, and returns that part of the recipe."""
    present = flatten(values)
    chosen = {key: value for key, value in recipe.items() if present.get(key) == AUTO}
    for key, value in chosen.items():
        section, _, name = key.partition(".")
        values[section][name] = value
    return chosen


def _section(values: Values, name: str) -> Values:
    """Returns a section of the config, or an empty one that is no part of it if the config's is malformed."""
    section = values.get(name)
    return section if isinstance(section, dict) else {}
