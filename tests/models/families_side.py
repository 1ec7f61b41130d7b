"""What test_families_in_transformers.py asks of transformers. It runs in an environment of its own, which has torch."""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

PLUS_ONE = "gemma2", "gemma3"  # their norms store the scale less one


def create(folder):
    """From the config.json that is there, which it keeps as a user's older file would be."""
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    for name, parameter in model.named_parameters():
        is_scale = parameter.ndim == 1 and not name.endswith("bias") and model.config.model_type[:6] not in PLUS_ONE
        parameter.normal_(mean=float(is_scale), std=0.2)
        if "q_norm" in name and model.config.model_type.startswith("gemma4"):
            parameter *= len(parameter) ** -0.5  # nothing else scales its scores, and rounding would grow a hundredfold
    for scalar in (each for name, each in model.named_buffers() if name.endswith("layer_scalar")):
        scalar.uniform_(0.5, 1.2)
    (folder / "config.json").rename(folder / "terse.json")
    model.save_pretrained(folder)


def answer(folder):
    # Its other kernels leave Gemma 2's cap out.
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    if (folder / "adapter").exists():
        base = json.loads((folder / "adapter/adapter_config.json").read_text())["base_model_name_or_path"]
        base = transformers.AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager", dtype=torch.float32)
        adapted = peft.PeftModel.from_pretrained(base, folder / "adapter").eval()
        np.save(folder / "adapted.npy", adapted(torch.tensor(json.loads(sys.argv[3]))).logits)
    tokens = torch.tensor(json.loads(sys.argv[3]))
    # Its cache obeys a `sliding_window` even in a Llama, whose layers do not.
    settings = {"do_sample": False, "use_cache": False, "eos_token_id": None, "pad_token_id": 0}
    greedy = model.generate(tokens[:1, :5], max_new_tokens=16, **settings)
    has_balance = hasattr(model.config, "router_aux_loss_coef")
    balance = {"balance": model(tokens, output_router_logits=True).aux_loss} if has_balance else {}
    np.savez(folder / "answers.npz", logits=model(tokens).logits, greedy=greedy[0, 5:], **balance)


warnings.filterwarnings("error", module="peft")
torch.manual_seed(0)
with torch.no_grad():
    for folder in sorted(Path(sys.argv[2]).iterdir()):
        if sys.argv[1] == "create":
            create(folder)
        answer(folder)
