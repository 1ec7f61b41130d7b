"""Translates between a decoder's config and the config.json of transformers.

`fields` are the decoder's own settings. `text` is the text model's part of a config.json, and `settings` has the keys
of it that the family reads, under Llama's names and with their defaults filled in.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from .families import FAMILIES, Family, Settings, has_rope
from .settings import YARN_TURNS, DecoderSettings, Rope

# On a CPU a loop over layers copies their weights and activations, which costs a narrow model a fifth of its step.
_WIDEST_UNROLLED = 768
# Our name and that of transformers, for the settings that only change their name.
_RENAMED = {
    "vocab_size": "vocab_size",
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "mlp_width": "intermediate_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "tied_head": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
    "attention_bias": "attention_bias",
    "mlp_bias": "mlp_bias",
    "query_scalar": "query_pre_attn_scalar",
    "score_cap": "attn_logit_softcapping",
    "logit_cap": "final_logit_softcapping",
    "positions": "n_positions",
    "global_keys_are_values": "attention_k_eq_v",
    "shared_kv_layers": "num_kv_shared_layers",
    "wide_shared_mlp": "use_double_wide_mlp",
}
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "relu": "relu",
}
# Keys whose other values the decoder cannot compute, in any family.
_FIXED_IN_ALL = {
    "is_causal": True,
    "use_bidirectional_attention": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
}
_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_RAMP = _ORIGINAL_CONTEXT, "low_freq_factor", "high_freq_factor"
_LOCAL = "sliding_attention"
_GLOBAL = "full_attention"
_GLOBAL_HEAD_KEYS = {"head_dim", "num_key_value_heads"}  # what Gemma 4's per_layer_config may set
_FAMILY_OF_TYPE = {kind: name for name, family in FAMILIES.items() for kind in family.model_types or [name]}


class _Scaling(NamedTuple):
    """How RoPE's frequencies are changed. The defaults leave them as they are."""

    divisor: float = 1
    ramp: list[float] | None = None
    share: float = 1  # of the frequencies that turn
    yarn: int | None = None


def read_config(document: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields of a DecoderSettings for a config.json. Raises ValueError for what it cannot compute."""
    model_type = document.get("model_type", "missing")
    name = _FAMILY_OF_TYPE.get(model_type)
    if name is None:
        raise ValueError(f"its model_type is {model_type}, and the known ones are {', '.join(sorted(_FAMILY_OF_TYPE))}")
    family = FAMILIES[name]
    text = document.get("text_config") or document
    _check_computable(family, {**document, **text})
    settings = _read_settings(family, text)
    activation = _read_activation(family, settings)

    fields = _read_renamed(settings)
    fields |= _read_window(family, settings)
    fields |= _read_rope(family, settings, text)
    fields |= _read_experts(settings, text)
    fields |= _read_global_heads(fields, settings, text)
    fields |= _read_layer_inputs(settings)
    return {"family": name, **fields, "activation": activation, "scan": fields["width"] > _WIDEST_UNROLLED}


def write_config(config: DecoderSettings) -> dict[str, Any]:
    """Returns the config.json of a decoder.

    In the families that transformers 4 has, RoPE is spelled as it is there, which transformers 5 also reads.
    """
    family = config.traits
    settings = _settings_of_any_family(config)
    if family.keys.get("rope_parameters"):
        settings["rope_parameters"] = _rope_parameters(config)

    document = {
        "architectures": [family.architecture],
        "model_type": family.model_types[0] if family.model_types else config.family,
        **{family.spellings.get(key, key): value for key, value in settings.items() if key in family.keys},
    }
    if config.positions:
        document["max_position_embeddings"] = config.positions
    if config.rope_yarn:
        document["max_position_embeddings"] = round(config.rope_yarn * config.rope_divisor)
    return document


def _settings_of_any_family(config: DecoderSettings) -> dict[str, Any]:
    """Returns a value for the keys of all families, under Llama's names. Each family keeps only its own."""
    defaults = config.traits.keys
    activation_names = (defaults["hidden_act"], *_ACTIVATIONS)  # the family's own spelling is preferred
    layer_types = [
        _LOCAL if config.window and is_local else _GLOBAL for is_local in config.by_layer(config.window_layers)
    ]
    dense_layers = [layer for layer, has_experts in enumerate(config.by_layer(config.expert_layers)) if not has_experts]
    return {theirs: getattr(config, ours) for ours, theirs in _RENAMED.items()} | {
        "hidden_act": next(name for name in activation_names if _ACTIVATIONS[name] == config.activation),
        "query_pre_attn_scalar": _whole_if_possible(config.query_scalar or config.head_size),
        "use_sliding_window": bool(config.window),
        "sliding_window": config.window,
        "sliding_window_pattern": len(config.window_layers),
        "layer_types": layer_types,
        "no_rope_layers": list(map(int, config.by_layer(config.rope_layers))),
        "rope_theta": config.rope_base or defaults.get("rope_theta"),
        "rope_local_base_freq": config.rope_local_base or defaults.get("rope_local_base_freq"),
        "rope_scaling": _rope_scaling(config),
        "n_positions": config.positions or defaults.get("n_positions"),
        "global_head_dim": config.global_head_size or defaults.get("global_head_dim"),
        "num_global_key_value_heads": config.global_kv_heads,
        "hidden_size_per_layer_input": config.layer_input_width or 0,
        "vocab_size_per_layer_input": config.vocab_size,
        "enable_moe_block": bool(config.experts),
        "num_experts": config.experts or defaults.get("num_experts"),
        "num_experts_per_tok": config.experts_per_token,
        "moe_intermediate_size": config.expert_width or config.mlp_width,
        "mlp_only_layers": dense_layers,
        "norm_topk_prob": config.normalize_shares,
        "router_aux_loss_coef": config.balance_weight,
    }


def _rope_scaling(config: DecoderSettings) -> dict[str, Any] | None:
    if config.rope_yarn:
        return {"rope_type": "yarn", "factor": config.rope_divisor, _ORIGINAL_CONTEXT: config.rope_yarn}
    if config.rope_ramp:
        ramp = dict(zip(_RAMP, config.rope_ramp, strict=True))
        return {"rope_type": "llama3", "factor": config.rope_divisor, **ramp}
    if config.rope_divisor != 1:
        return {"rope_type": "linear", "factor": config.rope_divisor}
    return None


def _rope_parameters(config: DecoderSettings) -> dict[str, Any]:
    """Returns RoPE as transformers 5 spells it, with a part for each kind of layer."""
    defaults = config.traits.keys["rope_parameters"]
    local_rope = dict(defaults[_LOCAL])
    if config.rope_local_base:
        local_rope["rope_theta"] = config.rope_local_base
    global_rope = defaults[_GLOBAL] | {"rope_theta": config.rope_base, "partial_rotary_factor": config.rope_share}
    if config.rope_divisor != 1:
        global_rope["factor"] = config.rope_divisor
    return {_LOCAL: local_rope, _GLOBAL: global_rope}


def _check_computable(family: Family, document: Settings) -> None:
    if document.get("quantization_config"):
        raise ValueError("it is quantized (quantization_config). Use the model that it was made from")
    if "AutoModelForCausalLM" in (document.get("auto_map") or ()):
        raise ValueError("it has code of its own (auto_map), which may compute something else")
    for key, fixed in {**_FIXED_IN_ALL, **family.fixed}.items():
        if document.get(key) not in (None, fixed):
            raise ValueError(f"it has {key}={document[key]}, and only {key}={fixed} can be computed")


def _read_settings(family: Family, text: Settings) -> Settings:
    """Returns the keys that the family reads, under Llama's names, and checks the main sizes among them."""
    settings = {key: text.get(family.spellings.get(key, key), default) for key, default in family.keys.items()}
    for key in "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads":
        if not isinstance(settings[key], int) or settings[key] < 1:
            raise ValueError(f"its {family.spellings.get(key, key)} is {settings[key]}, and must be a count")
    return settings


def _read_activation(family: Family, settings: Settings) -> str:
    activation = _ACTIVATIONS.get(settings["hidden_act"])
    if activation is None:
        key = family.spellings.get("hidden_act", "hidden_act")
        raise ValueError(f"it has {key}={settings['hidden_act']}, and the known ones are {', '.join(_ACTIVATIONS)}")
    return activation


def _read_renamed(settings: Settings) -> dict[str, Any]:
    """Returns the fields that only change their name. One that the config leaves out gets the value it implies."""
    fields: dict[str, Any] = {ours: settings.get(theirs) for ours, theirs in _RENAMED.items()}
    implied = {
        "mlp_width": 4 * fields["width"],
        "kv_heads": fields["heads"],
        "head_size": fields["width"] // fields["heads"],
        "tied_head": False,
        "attention_bias": False,
        "mlp_bias": False,
        "global_keys_are_values": False,
        "wide_shared_mlp": False,
        "shared_kv_layers": 0,
    }
    return fields | {key: value for key, value in implied.items() if fields[key] is None}


def _read_window(family: Family, settings: Settings) -> dict[str, Any]:
    """Returns the sliding window, and the pattern of the layers that use it."""
    layers = settings["num_hidden_layers"]
    window = settings.get("sliding_window") if settings.get("use_sliding_window", True) else None
    kinds = settings.get("layer_types")
    if kinds is None:
        kinds = [_LOCAL if window and family.is_local(settings, layer) else _GLOBAL for layer in range(layers)]
    if len(kinds) != layers or set(kinds) - {_LOCAL, _GLOBAL}:
        raise ValueError(f"its layer_types must be {_LOCAL} or {_GLOBAL}, for each of its {layers} layers")
    if family.ends_with_global_layer:
        kinds = [*kinds[:-1], _GLOBAL]
    if _LOCAL in kinds and not window:
        raise ValueError(f"its layer_types have {_LOCAL}, but it uses no sliding_window")
    window_layers = _shortest_pattern([kind == _LOCAL for kind in kinds]) if window else [True]
    return {"window": window, "window_layers": window_layers}


def _read_experts(settings: Settings, text: Settings) -> dict[str, Any]:
    count = text.get("num_local_experts", settings["num_experts"]) if "num_experts" in settings else None
    has_experts = bool(settings.get("enable_moe_block", count))
    if has_experts and not (count and settings["num_experts_per_tok"]):
        raise ValueError("it has experts, but does not say how many, or how many of them a token uses")
    step = settings.get("decoder_sparse_step", 1)
    dense_layers = settings.get("mlp_only_layers") or ()
    by_layer = [layer not in dense_layers and (layer + 1) % step == 0 for layer in range(settings["num_hidden_layers"])]
    return {
        "experts": count if has_experts else None,
        "experts_per_token": settings["num_experts_per_tok"] if has_experts else 1,
        "expert_width": settings.get("moe_intermediate_size") if has_experts else None,
        "expert_layers": _shortest_pattern(by_layer),
        "normalize_shares": has_experts and settings.get("norm_topk_prob", True),
        "balance_weight": settings.get("router_aux_loss_coef", 0),
        "balance_each_layer": False,
    }


def _read_global_heads(fields: Settings, settings: Settings, text: Settings) -> dict[str, Any]:
    """Returns the head size and the key/value heads of Gemma 4's global layers, or None for each that is not set.

    Published configs have two keys for them. transformers saves an override for each global layer instead.
    """
    size = settings.get("global_head_dim")
    kv_heads = settings.get("num_global_key_value_heads") if fields["global_keys_are_values"] else None
    if "per_layer_config" in text:
        overrides = {int(layer): override for layer, override in (text["per_layer_config"] or {}).items()}
        first: Settings = next(iter(overrides.values()), {})
        pattern = fields["window_layers"]
        global_layers = [layer for layer in range(fields["layers"]) if not pattern[layer % len(pattern)]]
        expected = dict.fromkeys(global_layers, first) if first else {}
        allowed_keys = _GLOBAL_HEAD_KEYS if size else set()
        if overrides != expected or first.keys() - allowed_keys:
            raise ValueError("its per_layer_config does more than give all global layers of a Gemma 4 other heads")
        if size:
            size = first.get("head_dim", fields["head_size"])
        kv_heads = first.get("num_key_value_heads")
    return {"global_head_size": size, "global_kv_heads": None if kv_heads == fields["kv_heads"] else kv_heads}


def _read_layer_inputs(settings: Settings) -> dict[str, Any]:
    width = settings.get("hidden_size_per_layer_input") or None
    if width:
        rows = settings["vocab_size_per_layer_input"]
        if rows != settings["vocab_size"]:
            raise ValueError(f"its vocab_size_per_layer_input is {rows}, and must be its vocab_size")
    return {"layer_input_width": width}


def _read_rope(family: Family, settings: Settings, text: Settings) -> dict[str, Any]:
    local_rope, global_rope = _local_and_global_rope(family, settings)
    if _scaling(local_rope, text) != _Scaling():
        raise ValueError("its rope_parameters scale RoPE in local layers")
    scaling = _scaling(global_rope, text)
    return {
        "rope_base": global_rope.get("rope_theta", settings.get("rope_theta")),
        "rope_divisor": scaling.divisor,
        "rope_ramp": scaling.ramp,
        "rope_share": scaling.share,
        "rope_yarn": scaling.yarn,
        "rope_local_base": local_rope["rope_theta"],
        "rope_layers": _shortest_pattern([has_rope(settings, layer) for layer in range(settings["num_hidden_layers"])]),
    }


def _local_and_global_rope(family: Family, settings: Settings) -> tuple[Settings, Settings]:
    """Returns RoPE's parameters for local layers and for the others, as transformers 4 or 5 has spelled them."""
    default_parameters = family.keys.get("rope_parameters")
    parameters = settings.get("rope_parameters") or default_parameters or {}
    has_rope_for_each_kind = default_parameters or "rope_local_base_freq" in settings
    if not has_rope_for_each_kind:
        nested = parameters.keys() & {_LOCAL, _GLOBAL}
        if nested:
            raise ValueError(f"its rope_parameters has a part for {min(nested)}, which this family does not")
        return {"rope_theta": None}, settings.get("rope_scaling") or parameters

    unknown = parameters.keys() - {_LOCAL, _GLOBAL}
    if unknown:
        raise ValueError(f"its rope_parameters has {min(unknown)}, and not a part for each kind of layer")
    local_rope = {"rope_theta": settings.get("rope_local_base_freq")} | (parameters.get(_LOCAL) or {})
    global_rope = (parameters.get(_GLOBAL) or {}) | (settings.get("rope_scaling") or {})
    return local_rope, global_rope


def _scaling(rope: Settings, text: Settings) -> _Scaling:
    kind = rope.get("rope_type", rope.get("type", "default"))
    share = rope.get("partial_rotary_factor") or 1
    if share != 1 and kind != "proportional":
        raise ValueError(f"it has partial_rotary_factor={share}, which needs rope_type=proportional")
    with_context = {_ORIGINAL_CONTEXT: text.get("max_position_embeddings"), **rope}
    match kind:
        case "default":
            return _Scaling()
        case "linear":
            return _Scaling(divisor=rope["factor"])
        case "proportional":
            return _Scaling(divisor=rope.get("factor", 1), share=share)
        case "llama3":
            return _Scaling(divisor=rope["factor"], ramp=[with_context[key] for key in _RAMP])
        case "yarn":
            _check_usual_yarn(with_context)
            return _Scaling(divisor=rope["factor"], yarn=with_context[_ORIGINAL_CONTEXT])
    known = "default, linear, llama3, proportional, yarn"
    raise ValueError(f"its rope_scaling has rope_type={kind}, and the known ones are {known}")


def _check_usual_yarn(rope: Settings) -> None:
    if not rope[_ORIGINAL_CONTEXT]:
        raise ValueError(f"its YaRN has no {_ORIGINAL_CONTEXT}")
    magnitude = Rope(base=1, divisor=rope["factor"], yarn=1).magnitude
    usual = YARN_TURNS | {"attention_factor": magnitude, "truncate": True, "mscale_all_dim": 0}
    for key, value in usual.items():
        if rope.get(key) is not None and not math.isclose(rope[key], value, rel_tol=1e-6):
            raise ValueError(f"its YaRN has {key}={rope[key]}, and only the usual {value} is known")


def _shortest_pattern(by_layer: list[bool]) -> list[bool]:
    """Returns the shortest pattern that gives these values when it is repeated."""
    lengths = range(1, len(by_layer) + 1)
    period = next(length for length in lengths if by_layer[length:] == by_layer[:-length])
    return by_layer[:period]


def _whole_if_possible(number: float) -> float:
    return int(number) if number == int(number) else number
