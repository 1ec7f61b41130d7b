"""Writes a random Gemma 3 checkpoint, and the logits that transformers gives for it.

Needs torch and transformers, which the tests do not: run it with `just gemma3-fixture`.
"""

from pathlib import Path

import numpy as np
import torch
import transformers

# Seven layers hold both kinds and do not divide by six. As in the 27B, the query scalar is not the head size.
CONFIG = transformers.Gemma3TextConfig(
    vocab_size=64,
    hidden_size=24,
    intermediate_size=40,
    num_hidden_layers=7,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=8,
    query_pre_attn_scalar=11,
    sliding_window=6,
    rope_parameters={
        "sliding_attention": {"rope_type": "default", "rope_theta": 10_000.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 1_000_000.0, "factor": 8.0},
    },
    attn_implementation="eager",
)

torch.manual_seed(0)
model = transformers.Gemma3ForCausalLM(CONFIG).eval()
with torch.no_grad():
    # Far from the initial values, where norms are zero and attention is uniform, so that mistakes show.
    for parameter in model.parameters():
        parameter.normal_(std=0.3)
    tokens = torch.randint(CONFIG.vocab_size, (2, 20))
    logits = model(tokens).logits

np.savez_compressed(
    Path(__file__).parent / "fixtures" / "gemma3.npz",
    tokens=tokens.numpy(),
    logits=logits.numpy(),
    transformers_version=transformers.__version__,
    **{name: parameter.detach().numpy() for name, parameter in model.named_parameters()},
)
