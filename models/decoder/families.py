"""How each family of models differs from Llama, and what Hugging Face's files call its parts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

BARE = "!"  # after the name of a tensor that is no module's `weight`
OUTPUTS = "output", "down", "expert_down", "layer_input_output"  # the projections into the model's width

Settings = Mapping[str, Any]  # a config.json, under Llama's names

# The following tables are put together into each family's `keys`: the keys of its config.json, with their defaults.
_SIZES = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"])
_COMMON = _SIZES | {"hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
_ROTARY = _COMMON | {
    "num_key_value_heads": None,
    "head_dim": None,
    "rope_theta": 10_000,
    "rope_scaling": None,
    "rope_parameters": None,
}
_OPTIONAL_WINDOW = {"use_sliding_window": False, "sliding_window": None, "layer_types": None}
_QWEN = _ROTARY | _OPTIONAL_WINDOW | {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
# The multimodal checkpoints leave out every size that has its default.
_GEMMA = _ROTARY | {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_act": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "attention_bias": False,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "layer_types": None,
}
_EXPERTS = {"num_experts_per_tok": 8, "norm_topk_prob": False, "router_aux_loss_coef": 0.001}
_GEMMA4 = {key: value for key, value in _GEMMA.items() if not key.startswith(("rope_", "query_"))} | {
    "vocab_size": 262_144,
    "num_hidden_layers": 30,
    "final_logit_softcapping": None,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 10_000},
        "full_attention": {"rope_type": "proportional", "rope_theta": 1_000_000, "partial_rotary_factor": 0.25},
    },
    "global_head_dim": 512,
    "num_global_key_value_heads": None,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
}

# By the name of each of our weights, its module in transformers. {} stands for a layer's number.
_MODULES = {
    "embedding": "model.embed_tokens",
    "pre_attention_norm": "model.layers.{}.input_layernorm",
    "query": "model.layers.{}.self_attn.q_proj",
    "key": "model.layers.{}.self_attn.k_proj",
    "value": "model.layers.{}.self_attn.v_proj",
    "query_norm": "model.layers.{}.self_attn.q_norm",
    "key_norm": "model.layers.{}.self_attn.k_norm",
    "output": "model.layers.{}.self_attn.o_proj",
    "pre_mlp_norm": "model.layers.{}.post_attention_layernorm",
    "gate": "model.layers.{}.mlp.gate_proj",
    "up": "model.layers.{}.mlp.up_proj",
    "down": "model.layers.{}.mlp.down_proj",
    "final_norm": "model.norm",
    "head": "lm_head",
}
_MODULES_WITH_OUTPUT_NORMS = _MODULES | {
    "post_attention_norm": "model.layers.{}.post_attention_layernorm",
    "pre_mlp_norm": "model.layers.{}.pre_feedforward_layernorm",
    "post_mlp_norm": "model.layers.{}.post_feedforward_layernorm",
}
_GEMMA4_MODULES = _MODULES_WITH_OUTPUT_NORMS | {
    "scalar": f"model.layers.{{}}.layer_scalar{BARE}",
    "layer_input_embedding": "model.embed_tokens_per_layer",
    "layer_input_projection": "model.per_layer_model_projection",
    "layer_input_norm": "model.per_layer_projection_norm",
    "layer_input_gate": "model.layers.{}.per_layer_input_gate",
    "layer_input_output": "model.layers.{}.per_layer_projection",
    "post_layer_input_norm": "model.layers.{}.post_per_layer_input_norm",
    "router": "model.layers.{}.router.proj",
    "router_norm": f"model.layers.{{}}.router.scale{BARE}",
    "expert_scale": f"model.layers.{{}}.router.per_expert_scale{BARE}",
    "post_dense_norm": "model.layers.{}.post_feedforward_layernorm_1",
    "pre_experts_norm": "model.layers.{}.pre_feedforward_layernorm_2",
    "post_experts_norm": "model.layers.{}.post_feedforward_layernorm_2",
}


def _separate_experts(block: str, gate: str, up: str, down: str) -> dict[str, str]:
    """Returns all the modules of a family that stores each expert's matrices apart, under these names."""
    names = {"expert_gate": gate, "expert_up": up, "expert_down": down}
    experts = {ours: f"model.layers.{{}}.{block}.experts.{{}}.{theirs}" for ours, theirs in names.items()}
    return _MODULES | {"router": f"model.layers.{{}}.{block}.gate"} | experts


def _fused_experts(module: str) -> dict[str, str]:
    """Returns the tensors of experts that are stacked in this module, with gate and up concatenated."""
    names = {"expert_gate": "gate_up_proj", "expert_up": "gate_up_proj", "expert_down": "down_proj"}
    return {ours: f"model.layers.{{}}.{module}.{theirs}{BARE}" for ours, theirs in names.items()}


@dataclass(frozen=True)
class Family:
    """What sets one family of models apart. The defaults describe Llama."""

    architecture: str  # its class in transformers
    keys: Settings  # the keys that transformers reads from its config, each with the value that it takes if absent
    spellings: Mapping[str, str] = field(default_factory=dict)  # its own names for keys, by Llama's names
    fixed: Settings = field(default_factory=dict)  # keys whose other values the decoder cannot compute
    is_local: Callable[[Settings, int], bool] = lambda settings, layer: True  # where there are no `layer_types`
    model_types: tuple[str, ...] = ()  # if they are not the family's name. Exports take the first

    modules: Mapping[str, str] = field(default_factory=_MODULES.copy)  # weights that share a module are concatenated
    loaded_modules: Mapping[str, str] = field(default_factory=dict)  # those that transformers rearranges as it loads
    transposed: tuple[str, ...] = OUTPUTS  # those stored the other way round; all of ours end in the model's width

    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"  # rms_plus_one stores its scale minus one
    norms: tuple[Literal["pre", "post"], ...] = ("pre",)  # on the input of each block, or on its output
    query_key_norm: Literal["each_head", "all_heads"] | None = None
    biased: tuple[str, ...] = ()  # projections that always have a bias
    is_gated: bool = True
    scales_embedding: bool = False
    scales_queries: bool = True
    scales_layers: bool = False  # each layer's output, by a constant of the checkpoint
    has_value_norm: bool = False
    ends_with_global_layer: bool = False
    experts: Literal["in_place_of_mlp", "beside_mlp"] = "in_place_of_mlp"


def _from_max_window_layers(settings: Settings, layer: int) -> bool:
    return layer >= settings["max_window_layers"]


def _without_rope(settings: Settings, layer: int) -> bool:
    return not has_rope(settings, layer)


def has_rope(settings: Settings, layer: int) -> bool:
    """Says whether a layer has rotary positions. Only SmolLM3 leaves them out of some."""
    listed = settings.get("no_rope_layers")
    if listed:
        return bool(listed[layer])  # despite the name, 1 means that the layer has RoPE
    return "no_rope_layer_interval" not in settings or (layer + 1) % settings["no_rope_layer_interval"] != 0


_GEMMA4_FAMILY = Family(
    "Gemma4ForCausalLM",
    _GEMMA4
    | {"sliding_window": 512, "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262_144}
    | {"enable_moe_block": False, "num_experts": None, "num_experts_per_tok": None, "moe_intermediate_size": None},
    spellings={"hidden_act": "hidden_activation", "num_experts_per_tok": "top_k_experts"},
    fixed={"use_bidirectional_attention": "vision"},  # with this value, text stays causal
    is_local=lambda settings, layer: (layer + 1) % 6 != 0,
    model_types=("gemma4_text", "gemma4"),
    modules=_GEMMA4_MODULES | _fused_experts("experts"),
    norms=("pre", "post"),
    query_key_norm="each_head",
    scales_embedding=True,
    scales_queries=False,
    scales_layers=True,
    has_value_norm=True,
    ends_with_global_layer=True,
    experts="beside_mlp",
)

FAMILIES = {
    "llama": Family("LlamaForCausalLM", _ROTARY | {"attention_bias": False, "mlp_bias": False}),
    "mistral": Family(
        "MistralForCausalLM", _ROTARY | {"num_key_value_heads": 8, "sliding_window": 4096}, fixed={"layer_types": None}
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        _ROTARY
        | {"num_key_value_heads": 8, "sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1_000_000}
        | {"num_experts": 8, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.001},
        spellings={"num_experts": "num_local_experts"},
        fixed={"layer_types": None},
        modules=_separate_experts("block_sparse_moe", "w1", "w3", "w2"),
        loaded_modules=_fused_experts("mlp.experts"),
    ),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        _ROTARY
        | _OPTIONAL_WINDOW
        | {"num_key_value_heads": 4, "tie_word_embeddings": True, "attention_bias": False, "mlp_bias": False}
        | {"rope_theta": 2_000_000, "no_rope_layers": None, "no_rope_layer_interval": 4},
        is_local=_without_rope,
    ),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN, is_local=_from_max_window_layers, biased=("query", "key", "value")),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        _QWEN | {"head_dim": 128, "attention_bias": False},
        is_local=_from_max_window_layers,
        query_key_norm="each_head",
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _ROTARY
        | _EXPERTS
        | {"num_key_value_heads": 4, "attention_bias": False, "use_sliding_window": False, "sliding_window": 4096}
        | {"num_experts": 128, "moe_intermediate_size": 768, "decoder_sparse_step": 1, "mlp_only_layers": None},
        fixed={"layer_types": None},
        modules=_separate_experts("mlp", "gate_proj", "up_proj", "down_proj"),
        loaded_modules=_fused_experts("mlp.experts"),
        query_key_norm="each_head",
    ),
    "olmoe": Family(
        "OlmoeForCausalLM",
        _ROTARY
        | _EXPERTS
        | {"rms_norm_eps": 1e-5, "attention_bias": False, "num_experts": 64, "router_aux_loss_coef": 0.01},
        fixed={"clip_qkv": None},
        modules=_separate_experts("mlp", "gate_proj", "up_proj", "down_proj"),
        loaded_modules=_fused_experts("mlp.experts"),
        query_key_norm="all_heads",
    ),
    "olmo2": Family(
        "Olmo2ForCausalLM",
        _ROTARY | {"rms_norm_eps": 1e-5, "attention_bias": False},
        modules=_MODULES_WITH_OUTPUT_NORMS,
        norms=("post",),
        query_key_norm="all_heads",
    ),
    "gemma2": Family(
        "Gemma2ForCausalLM",
        _GEMMA | {"vocab_size": 256_000, "attn_logit_softcapping": 50, "final_logit_softcapping": 30},
        spellings={"hidden_act": "hidden_activation"},
        is_local=lambda settings, layer: layer % 2 == 0,
        modules=_MODULES_WITH_OUTPUT_NORMS,
        norm="rms_plus_one",
        norms=("pre", "post"),
        scales_embedding=True,
    ),
    "gemma3": Family(
        "Gemma3ForCausalLM",
        _GEMMA
        | {"vocab_size": 262_208, "rope_theta": 1_000_000, "rope_local_base_freq": 10_000, "sliding_window_pattern": 6},
        spellings={"hidden_act": "hidden_activation"},
        fixed={"attn_logit_softcapping": None, "final_logit_softcapping": None},
        is_local=lambda settings, layer: (layer + 1) % settings["sliding_window_pattern"] != 0,
        model_types=("gemma3_text", "gemma3"),
        modules=_MODULES_WITH_OUTPUT_NORMS,
        norm="rms_plus_one",
        norms=("pre", "post"),
        query_key_norm="each_head",
        scales_embedding=True,
    ),
    "gemma4": _GEMMA4_FAMILY,
    "gemma4_unified": replace(
        _GEMMA4_FAMILY,
        architecture="Gemma4UnifiedForCausalLM",
        keys=_GEMMA4 | {"sliding_window": 1024},
        model_types=("gemma4_unified_text", "gemma4_unified"),
    ),
    "gpt2": Family(
        "GPT2LMHeadModel",
        _COMMON | {"hidden_act": "gelu_new", "rms_norm_eps": 1e-5, "tie_word_embeddings": True, "n_positions": 1024},
        spellings={
            "hidden_size": "n_embd",
            "intermediate_size": "n_inner",
            "num_hidden_layers": "n_layer",
            "num_attention_heads": "n_head",
            "hidden_act": "activation_function",
            "rms_norm_eps": "layer_norm_epsilon",
        },
        fixed={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
        modules={
            "embedding": "transformer.wte",
            "positions": "transformer.wpe",
            "pre_attention_norm": "transformer.h.{}.ln_1",
            **dict.fromkeys(["query", "key", "value"], "transformer.h.{}.attn.c_attn"),
            "output": "transformer.h.{}.attn.c_proj",
            "pre_mlp_norm": "transformer.h.{}.ln_2",
            "up": "transformer.h.{}.mlp.c_fc",
            "down": "transformer.h.{}.mlp.c_proj",
            "final_norm": "transformer.ln_f",
            "head": "lm_head",
        },
        transposed=("query", "key", "value", "up"),
        norm="layer",
        biased=("query", "key", "value", "output", "up", "down"),
        is_gated=False,
    ),
}
