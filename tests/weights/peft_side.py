"""Has PEFT make adapters of many kinds, and saves the logits that it computes with each."""

import json
import sys
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

root = Path(sys.argv[1])
tokens = torch.tensor(json.loads(sys.argv[2]))
torch.manual_seed(0)
for name, (base, settings) in json.loads(sys.argv[3]).items():
    model = transformers.AutoModelForCausalLM.from_pretrained(root / base, attn_implementation="eager")
    if "vocab_size" in settings:
        model.resize_token_embeddings(settings.pop("vocab_size"), mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **{"r": 4, "lora_alpha": 6} | settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(root / name)
        np.save(root / name / "logits.npy", model.eval()(tokens).logits)
