"""Between a decoder's config and the way transformers spells it."""

from collections.abc import Mapping
from typing import Any

from .families import FAMILIES, Family, Settings, has_rope
from .settings import DecoderSettings

# On a CPU a loop over layers copies their weights and activations, which costs a narrow model a fifth of its step.
_WIDEST_UNROLLED = 768
# Ours and theirs, for the settings that only change their name.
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
_FIXED_IN_ALL = {
    "is_causal": True,
    "use_bidirectional_attention": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
}
_RAMP = "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"
_LOCAL = "sliding_attention"
_GLOBAL = "full_attention"
_FAMILY_OF_TYPE = {kind: name for name, family in FAMILIES.items() for kind in family.model_types or [name]}


def read_config(document: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a DecoderSettings. Raises ValueError for what the decoder cannot compute."""
    kind = document.get("model_type", "missing")
    name = _FAMILY_OF_TYPE.get(kind)
    if name is None:
        raise ValueError(f"its model_type is {kind}, and the known ones are {', '.join(sorted(_FAMILY_OF_TYPE))}")
    family = FAMILIES[name]
    text = document.get("text_config") or document
    _check_computable(family, {**document, **text})
    settings = {key: text.get(family.spellings.get(key, key), default) for key, default in family.keys.items()}
    for key in "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads":
        if not isinstance(settings[key], int) or settings[key] < 1:
            raise ValueError(f"its {family.spellings.get(key, key)} is {settings[key]}, and must be a count")
    activation = _ACTIVATIONS.get(settings["hidden_act"])
    if activation is None:
        key = family.spellings.get("hidden_act", "hidden_act")
        raise ValueError(f"it has {key}={settings['hidden_act']}, and the known ones are {', '.join(_ACTIVATIONS)}")

    fields: dict[str, Any] = {ours: settings.get(theirs) for ours, theirs in _RENAMED.items()}
    implied = {
        "mlp_width": 4 * fields["width"],
        "kv_heads": fields["heads"],
        "head_size": fields["width"] // fields["heads"],
        **dict.fromkeys(
            ["tied_head", "attention_bias", "mlp_bias", "global_keys_are_values", "wide_shared_mlp"], False
        ),
        "shared_kv_layers": 0,
    }
    fields |= {key: value for key, value in implied.items() if fields[key] is None}
    fields |= _read_window(family, settings) | _read_rope(family, settings, text) | _read_experts(settings, text)
    fields |= _read_global_heads(fields, settings, text) | _read_layer_inputs(settings)
    return {"family": name, **fields, "activation": activation, "scan": fields["width"] > _WIDEST_UNROLLED}


def write_config(config: DecoderSettings) -> dict[str, Any]:
    """In the families that transformers 4 has, RoPE is spelled as there, which 5 also reads."""
    family = config.traits
    is_local = [bool(config.window and each) for each in config.by_layer(config.window_layers)]
    scaling: dict[str, Any] = {"rope_type": "linear", "factor": config.rope_divisor}
    if config.rope_ramp:
        scaling |= {"rope_type": "llama3", **dict(zip(_RAMP, config.rope_ramp, strict=True))}
    settings = {theirs: getattr(config, ours) for ours, theirs in _RENAMED.items()} | {
        "hidden_act": next(
            n for n in (family.keys["hidden_act"], *_ACTIVATIONS) if _ACTIVATIONS[n] == config.activation
        ),
        "query_pre_attn_scalar": _whole_if_possible(config.query_scalar or config.head_size),
        "use_sliding_window": bool(config.window),
        "sliding_window": config.window,
        "sliding_window_pattern": len(config.window_layers),
        "layer_types": [_LOCAL if each else _GLOBAL for each in is_local],
        "no_rope_layers": list(map(int, config.by_layer(config.rope_layers))),
        "rope_theta": config.rope_base or family.keys.get("rope_theta"),
        "rope_local_base_freq": config.rope_local_base or family.keys.get("rope_local_base_freq"),
        "rope_scaling": scaling if config.rope_ramp or config.rope_divisor != 1 else None,
        "n_positions": config.positions or family.keys.get("n_positions"),
        "global_head_dim": config.global_head_size or family.keys.get("global_head_dim"),
        "num_global_key_value_heads": config.global_kv_heads,
        "hidden_size_per_layer_input": config.layer_input_width or 0,
        "vocab_size_per_layer_input": config.vocab_size,
        "enable_moe_block": bool(config.experts),
        "num_experts": config.experts or family.keys.get("num_experts"),
        "num_experts_per_tok": config.experts_per_token,
        "moe_intermediate_size": config.expert_width or config.mlp_width,
        "mlp_only_layers": [layer for layer, has in enumerate(config.by_layer(config.expert_layers)) if not has],
        "norm_topk_prob": config.normalize_shares,
        "router_aux_loss_coef": config.balance_weight,
    }
    usual = family.keys.get("rope_parameters")
    if usual:
        of_global = {"rope_theta": config.rope_base, "partial_rotary_factor": config.rope_share}
        of_global |= {"factor": config.rope_divisor} if config.rope_divisor != 1 else {}
        of_local = {"rope_theta": config.rope_local_base} if config.rope_local_base else {}
        settings["rope_parameters"] = {_LOCAL: usual[_LOCAL] | of_local, _GLOBAL: usual[_GLOBAL] | of_global}
    return {
        "architectures": [family.architecture],
        "model_type": (*family.model_types, config.family)[0],
        **{family.spellings.get(key, key): value for key, value in settings.items() if key in family.keys},
        **({"max_position_embeddings": config.positions} if config.positions else {}),
    }


def _check_computable(family: Family, document: Settings) -> None:
    if document.get("quantization_config"):
        raise ValueError("it is quantized (quantization_config). Use the model that it was made from")
    if "AutoModelForCausalLM" in (document.get("auto_map") or ()):
        raise ValueError("it has code of its own (auto_map), which may compute something else")
    for key, fixed in {**_FIXED_IN_ALL, **family.fixed}.items():
        if document.get(key) not in (None, fixed):
            raise ValueError(f"it has {key}={document[key]}, and only {key}={fixed} can be computed")


def _read_window(family: Family, settings: Settings) -> dict[str, Any]:
    layers = settings["num_hidden_layers"]
    window = settings.get("sliding_window") if settings.get("use_sliding_window", True) else None
    kinds = settings.get("layer_types")
    if kinds is None:
        kinds = [_LOCAL if window and family.is_local(settings, layer) else _GLOBAL for layer in range(layers)]
    if len(kinds) != layers or set(kinds) - {_LOCAL, _GLOBAL}:
        raise ValueError(f"its layer_types must be {_LOCAL} or {_GLOBAL}, for each of its {layers} layers")
    kinds = [*kinds[:-1], _GLOBAL] if family.ends_with_global_layer else kinds
    if _LOCAL in kinds and not window:
        raise ValueError(f"its layer_types have {_LOCAL}, but it uses no sliding_window")
    return {"window": window, "window_layers": _shortest([kind == _LOCAL for kind in kinds]) if window else [True]}


def _read_experts(settings: Settings, text: Settings) -> dict[str, Any]:
    count = text.get("num_local_experts", settings["num_experts"]) if "num_experts" in settings else None
    has_any = bool(settings.get("enable_moe_block", count))
    if has_any and not (count and settings["num_experts_per_tok"]):
        raise ValueError("it has experts, but does not say how many, or how many of them a token uses")
    step = settings.get("decoder_sparse_step", 1)
    dense = settings.get("mlp_only_layers") or ()
    by_layer = [layer not in dense and (layer + 1) % step == 0 for layer in range(settings["num_hidden_layers"])]
    return {
        "experts": count if has_any else None,
        "experts_per_token": settings["num_experts_per_tok"] if has_any else 1,
        "expert_width": settings.get("moe_intermediate_size") if has_any else None,
        "expert_layers": _shortest(by_layer),
        "normalize_shares": has_any and settings.get("norm_topk_prob", True),
        "balance_weight": settings.get("router_aux_loss_coef", 0),
        "balance_each_layer": False,
    }


def _read_global_heads(fields: Settings, settings: Settings, text: Settings) -> dict[str, Any]:
    """Published configs have two keys for them. transformers saves a part for each global layer instead."""
    size = settings.get("global_head_dim")
    kv_heads = settings.get("num_global_key_value_heads") if fields["global_keys_are_values"] else None
    if "per_layer_config" in text:
        pattern = fields["window_layers"]
        parts = {int(key): each for key, each in (text["per_layer_config"] or {}).items()}
        first: Settings = next(iter(parts.values()), {})
        expected = {layer: first for layer in range(fields["layers"]) if first and not pattern[layer % len(pattern)]}
        if parts != expected or first.keys() - ({"head_dim", "num_key_value_heads"} if size else set()):
            raise ValueError("its per_layer_config does more than give all global layers of a Gemma 4 other heads")
        size = size and first.get("head_dim", fields["head_size"])
        kv_heads = first.get("num_key_value_heads")
    return {"global_head_size": size, "global_kv_heads": None if kv_heads == fields["kv_heads"] else kv_heads}


def _read_layer_inputs(settings: Settings) -> dict[str, Any]:
    width = settings.get("hidden_size_per_layer_input") or None
    if width and (rows := settings["vocab_size_per_layer_input"]) != settings["vocab_size"]:
        raise ValueError(f"its vocab_size_per_layer_input is {rows}, and must be its vocab_size")
    return {"layer_input_width": width}


def _read_rope(family: Family, settings: Settings, text: Settings) -> dict[str, Any]:
    usual = family.keys.get("rope_parameters")
    parameters = settings.get("rope_parameters") or usual or {}
    local = {"rope_theta": None}
    if usual or "rope_local_base_freq" in settings:
        unknown = parameters.keys() - {_LOCAL, _GLOBAL}
        if unknown:
            raise ValueError(f"its rope_parameters has {min(unknown)}, and not a part for each kind of layer")
        local = {"rope_theta": settings.get("rope_local_base_freq")} | (parameters.get(_LOCAL) or {})
        parameters = (parameters.get(_GLOBAL) or {}) | (settings.get("rope_scaling") or {})
    elif nested := parameters.keys() & {_LOCAL, _GLOBAL}:
        raise ValueError(f"its rope_parameters has a part for {min(nested)}, which this family does not")
    else:
        parameters = settings.get("rope_scaling") or parameters
    if _scaling(local, text) != (1, None, 1):
        raise ValueError("its rope_parameters scale RoPE in local layers")
    divisor, ramp, share = _scaling(parameters, text)
    return {
        "rope_base": parameters.get("rope_theta", settings.get("rope_theta")),
        "rope_divisor": divisor,
        "rope_ramp": ramp,
        "rope_share": share,
        "rope_local_base": local["rope_theta"],
        "rope_layers": _shortest([has_rope(settings, layer) for layer in range(settings["num_hidden_layers"])]),
    }


def _scaling(rope: Settings, text: Settings) -> tuple[float, list[float] | None, float]:
    """The divisor, the ramp, and the share of the frequencies that turn."""
    kind = rope.get("rope_type", rope.get("type", "default"))
    share = rope.get("partial_rotary_factor") or 1
    if share != 1 and kind != "proportional":
        raise ValueError(f"it has partial_rotary_factor={share}, which needs rope_type=proportional")
    match kind:
        case "default":
            return 1, None, 1
        case "linear":
            return rope["factor"], None, 1
        case "proportional":
            return rope.get("factor", 1), None, share
        case "llama3":
            whole = {_RAMP[0]: text.get("max_position_embeddings"), **rope}
            return rope["factor"], [whole[key] for key in _RAMP], 1
    known = "default, linear, llama3, proportional"
    raise ValueError(f"its rope_scaling has rope_type={kind}, and the known ones are {known}")


def _shortest(by_layer: list[bool]) -> list[bool]:
    """The pattern that gives these when it is repeated."""
    return next(by_layer[:n] for n in range(1, len(by_layer) + 1) if by_layer[n:] == by_layer[:-n])


def _whole_if_possible(number: float) -> float:
    return int(number) if number == int(number) else number
