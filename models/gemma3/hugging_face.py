"""How transformers spells a Gemma 3: its config, and the names of its tensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .config import Gemma3Config

# Ours, theirs, and what transformers takes when a config leaves it out, as those of the multimodal models do.
_SIZES = (
    ("vocab_size", "vocab_size", 262_208),
    ("layers", "num_hidden_layers", 26),
    ("width", "hidden_size", 2304),
    ("mlp_width", "intermediate_size", 9216),
    ("heads", "num_attention_heads", 8),
    ("kv_heads", "num_key_value_heads", 4),
    ("head_size", "head_dim", 256),
    ("query_scalar", "query_pre_attn_scalar", 256),
    ("window", "sliding_window", 4096),
)
_FIXED = {
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "attention_bias": False,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "use_bidirectional_attention": False,
}
_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_LAYER_TENSORS = {
    "pre_attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "output": "self_attn.o_proj",
    "post_attention_norm": "post_attention_layernorm",
    "pre_mlp_norm": "pre_feedforward_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
    "post_mlp_norm": "post_feedforward_layernorm",
}
_TRANSPOSED = ("output", "down")  # theirs are [out, in], and ours all end in the model's width


def read_config(document: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a Gemma3Config. Raises ValueError for what this model cannot compute."""
    if (kind := document.get("model_type")) not in ("gemma3", "gemma3_text"):
        raise ValueError(f"its model_type is {kind}, and only gemma3 and gemma3_text can be read")
    if document.get("quantization_config"):
        raise ValueError("it is quantized")
    text = document.get("text_config") or document
    for key, fixed in _FIXED.items():
        if (text.get(key, fixed) or None) != (fixed or None):
            raise ValueError(f"it has {key}={text[key]}, where Gemma 3 has {fixed}")
    fields = {ours: text.get(theirs, default) for ours, theirs, default in _SIZES}
    return fields | _read_rope(text) | {"global_every": _read_pattern(text, fields["layers"]), "scan": True}


def write_config(config: Gemma3Config) -> dict[str, Any]:
    """RoPE is spelled as in transformers 4, which 5 also reads."""
    scaling = {"rope_type": "linear", "factor": config.rope_global_divisor} if config.rope_global_divisor != 1 else None
    sizes = {theirs: getattr(config, ours) for ours, theirs, _ in _SIZES}
    return {
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        **{key: int(size) if size == int(size) else size for key, size in sizes.items()},
        **_FIXED,
        "tie_word_embeddings": True,
        "sliding_window_pattern": config.global_every,
        "layer_types": _layer_types(config.layers, config.global_every),
        "rope_theta": config.rope_global_base,
        "rope_local_base_freq": config.rope_local_base,
        "rope_scaling": scaling,
    }


def tensors(config: Gemma3Config) -> Iterator[tuple[str, str, int | None, bool]]:
    yield "model.embed_tokens.weight", "embedding", None, False
    for layer in range(config.layers):
        for ours, theirs in _LAYER_TENSORS.items():
            yield f"model.layers.{layer}.{theirs}.weight", f"layers.{ours}", layer, ours in _TRANSPOSED
    yield "model.norm.weight", "final_norm", None, False


def _read_rope(text: Mapping[str, Any]) -> dict[str, float]:
    by_kind = text.get("rope_parameters") or {}
    if unknown := by_kind.keys() - {_LOCAL, _GLOBAL}:
        raise ValueError(f"its rope_parameters has {min(unknown)}, and not a part for each kind of layer")
    local = {"rope_theta": text.get("rope_local_base_freq", 10_000)} | (by_kind.get(_LOCAL) or {})
    whole = (
        {"rope_theta": text.get("rope_theta", 1_000_000)}
        | (by_kind.get(_GLOBAL) or {})
        | (text.get("rope_scaling") or {})
    )
    if _divisor(local) != 1:
        raise ValueError("it scales RoPE in its local layers")
    return {
        "rope_local_base": local["rope_theta"],
        "rope_global_base": whole["rope_theta"],
        "rope_global_divisor": _divisor(whole),
    }


def _divisor(rope: Mapping[str, Any]) -> float:
    if (kind := rope.get("type") or rope.get("rope_type", "default")) not in ("default", "linear"):
        raise ValueError(f"its RoPE is of the type {kind}, and only default and linear are built")
    return rope["factor"] if kind == "linear" else 1


def _read_pattern(text: Mapping[str, Any], layers: int) -> int:
    every = text.get("sliding_window_pattern") or text.get("_sliding_window_pattern") or 6
    if (kinds := text.get("layer_types")) in (None, _layer_types(layers, every)):
        return every
    every = kinds.index(_GLOBAL) + 1 if _GLOBAL in kinds else layers + 1
    if kinds != _layer_types(layers, every):
        raise ValueError("its layer_types do not put a global layer at even steps")
    return every


def _layer_types(layers: int, global_every: int) -> list[str]:
    return [_LOCAL if number % global_every else _GLOBAL for number in range(1, layers + 1)]
