"""A small config.json of each family, with every switch that it has turned on, and what the tests do with a model."""

import json
import tempfile
from pathlib import Path

import jax
import numpy as np

from diloco_cli.spec.abstract_model import AbstractModel
from diloco_cli.spec.topology import Mesh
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
GEMMA = GROUPED | LINEAR | {"head_dim": 12, "query_pre_attn_scalar": 11, "sliding_window": 6}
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
    "olmo2": GROUPED | LINEAR | {"model_type": "olmo2"},
    "gemma2": GEMMA | {"model_type": "gemma2", "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3": GEMMA | {"model_type": "gemma3_text", "sliding_window_pattern": 3},
    "gemma3-untied": GEMMA | {"model_type": "gemma3_text", "sliding_window_pattern": 2, "tie_word_embeddings": False},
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


def logits(architecture, params, tokens=TOKENS, segments=None, fsdp=1, tensor=1, adapter=None):
    abstract_model, sizes = (
        AbstractModel(architecture, "float32", adapter),
        Mesh(data=1, fsdp=fsdp, tensor=tensor).sizes,
    )
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[: fsdp * tensor], list(sizes.values())), list(sizes))
    placed = {w.name: jax.device_put(params[w.name], sharding(mesh, w.axes_on(sizes))) for w in abstract_model.weights}

    @jax.jit
    def forward(params, tokens, segments):
        model = abstract_model.bind(params)
        hidden = model(tokens, segments, MeshBackend(mesh, "none", "plain"))
        return model.logits(hidden.reshape(tokens.size, -1)).reshape(*tokens.shape, -1)

    return np.asarray(forward(placed, tokens, np.zeros_like(tokens) if segments is None else segments))
