"""The random checkpoint that transformers made, as Hugging Face folders."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy

FIXTURE = dict(np.load(Path(__file__).parents[1] / "models/fixtures/gemma3.npz"))
TENSORS = {name: tensor for name, tensor in FIXTURE.items() if name.startswith("model.")}
SIZES = {
    "model_type": "gemma3_text",
    "vocab_size": 64,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 7,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "query_pre_attn_scalar": 11,
    "sliding_window": 6,
}
CONFIG = SIZES | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}


def checkpoint(folder, config=CONFIG, tensors=TENSORS):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return str(folder)
