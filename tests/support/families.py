"""A small config.json of each family, with every switch that it has turned on, and what the tests do with a model."""

import json
import math
import tempfile
from pathlib import Path

import jax
import numpy as np

from diloco_cli.spec.abstract_model import AbstractModel
from diloco_cli.spec.topology import Mesh
from diloco_cli.spec.weights import arrays_of
from diloco_cli.store.checkpointing.saved_model import Rows
from diloco_cli.train.backend import MeshBackend
from diloco_cli.train.sharding import sharding
from diloco_cli.weights.export import export
from diloco_cli.weights.from_hugging_face import HuggingFaceModel

SIZES = {
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
GROUPED = SIZES | {"num_key_value_heads": 2}
WINDOW = {"use_sliding_window": True, "sliding_window": 6}
LINEAR = {"rope_theta": 300.0, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}
RAMP = {"factor": 8.0, "low_freq_factor": 1.5, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
GEMMA = GROUPED | LINEAR | {"head_dim": 12, "query_pre_attn_scalar": 11, "sliding_window": 6}
EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.03}
GEMMA4 = GROUPED | {"model_type": "gemma4_text", "head_dim": 8, "global_head_dim": 16, "sliding_window": 6}
GEMMA4 |= {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2, "num_hidden_layers": 6}
GEMMA4 |= {"final_logit_softcapping": 3.0, "hidden_size_per_layer_input": 0}
KEYS_ARE_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "num_key_value_heads": 4}
CONFIGS = {
    "llama2": SIZES | {"model_type": "llama", "sliding_window": 3},  # which a Llama ignores
    "llama3": GROUPED
    | {"model_type": "llama", "head_dim": 16, "rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **RAMP}},
    "llama-biased": GROUPED
    | LINEAR
    | {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "rms_norm_eps": 0.01}
    | {"tie_word_embeddings": True},
    "mistral": GROUPED | LINEAR | {"model_type": "mistral", "sliding_window": 6},
    "smollm3": GROUPED | LINEAR | WINDOW | {"model_type": "smollm3", "no_rope_layer_interval": 3},
    "qwen2": GROUPED | LINEAR | WINDOW | {"model_type": "qwen2", "max_window_layers": 1},
    "qwen2-no-window": GROUPED | {"model_type": "qwen2", "sliding_window": 6, "max_window_layers": 1},
    "qwen3": GROUPED | LINEAR | WINDOW | {"model_type": "qwen3", "head_dim": 12, "max_window_layers": 2},
    "qwen3-yarn": GROUPED | {"model_type": "qwen3", "head_dim": 16, "rope_theta": 100.0, "rope_scaling": YARN},
    "olmo2": GROUPED | LINEAR | {"model_type": "olmo2"},
    "gemma2": GEMMA | {"model_type": "gemma2", "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3": GEMMA | {"model_type": "gemma3_text", "sliding_window_pattern": 3},
    "gemma3-untied": GEMMA | {"model_type": "gemma3_text", "sliding_window_pattern": 2, "tie_word_embeddings": False},
    "mixtral": GROUPED | EXPERTS | {"model_type": "mixtral", "num_local_experts": 4, "sliding_window": 6},
    "qwen3-moe": GROUPED
    | EXPERTS
    | {
        "model_type": "qwen3_moe",
        "num_experts": 6,
        "moe_intermediate_size": 20,
        "norm_topk_prob": True,
        "head_dim": 12,
    },
    "qwen3-moe-dense-layers": GROUPED
    | EXPERTS
    | {"model_type": "qwen3_moe", "num_experts": 4, "moe_intermediate_size": 20, "num_hidden_layers": 7}
    | {"decoder_sparse_step": 2, "mlp_only_layers": [5]},
    "olmoe": GROUPED | EXPERTS | LINEAR | {"model_type": "olmoe", "num_experts": 4, "num_experts_per_tok": 3},
    "gemma4": GEMMA4 | KEYS_ARE_VALUES,
    "gemma4-unified": GEMMA4 | KEYS_ARE_VALUES | {"model_type": "gemma4_unified_text", "layer_types": None},
    "gemma4-layer-inputs": GEMMA4 | {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": 320},
    "gemma4-shared-kv": GEMMA4
    | {"layer_types": ["sliding_attention", "full_attention"] * 4, "num_hidden_layers": 8, "num_kv_shared_layers": 4}
    | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": 320},
    "gemma4-experts": GEMMA4
    | KEYS_ARE_VALUES
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 12},
    "gpt2": {"model_type": "gpt2", "vocab_size": 321, "n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": 48}
    | {"bos_token_id": 1, "eos_token_id": 2},
}
TOKENS = np.random.default_rng(0).integers(3, 320, (2, 24), np.int32)


def config_in(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


class _RandomModel(HuggingFaceModel):
    seed = 0

    def rows(self, shapes):
        random = np.random.default_rng(self.seed)
        for name, shape in shapes.items():
            yield Rows(name, 0, random.normal("norm" in name, 0.3, shape).astype("f4").reshape(-1, shape[-1]))


def random_checkpoint(folder, config, seed=0):
    with tempfile.TemporaryDirectory() as scratch:
        (source := _RandomModel(config_in(Path(scratch), config))).seed = seed
        export(source, folder, "float32")
    return folder


def logits(*arguments, **settings):
    return forward(*arguments, **settings)[0]


def forward(architecture, params, tokens=TOKENS, segments=None, adapter=None, **axes):
    """The logits, and any routing."""
    abstract_model, sizes = AbstractModel(architecture, "float32", adapter), Mesh.of(**axes).sizes
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[: math.prod(sizes.values())], list(sizes.values())), list(sizes))
    placed = {
        w.name: jax.device_put(params[w.name], sharding(mesh, w.axes_on(sizes)))
        for w in arrays_of(abstract_model.weights)
    }

    @jax.jit
    def run(params, tokens, segments):
        model = abstract_model.bind(params)
        hidden, routing = model.with_routing(tokens, segments, MeshBackend(mesh, "none", "plain"))
        return model.logits(hidden.reshape(tokens.size, -1)).reshape(*tokens.shape, -1), routing

    return jax.device_get(run(placed, tokens, np.zeros_like(tokens) if segments is None else segments))
