"""What test_transformers.py asks of transformers. It runs in an environment of its own, which has torch."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers

TEXT = {
    "vocab_size": 320,  # padded beyond the tokenizer's
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 7,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "query_pre_attn_scalar": 11,
    "sliding_window": 6,
}
OLD_ROPE = {"rope_theta": 5e4, "rope_local_base_freq": 300, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}


def randomized(model):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(std=0.05 if "embed_tokens" in name else 0.3)  # or it would only repeat its last token
    return model


def rewritten(source, target, config=None, rename=lambda name: name, head=None):
    shutil.copytree(source, target)
    tensors = {rename(name): each for name, each in safetensors.torch.load_file(target / "model.safetensors").items()}
    if head:
        tensors["lm_head.weight"] = tensors[head].clone()
    safetensors.torch.save_file(tensors, target / "model.safetensors", {"format": "pt"})
    if config:
        (target / "config.json").write_text(json.dumps(config))


def make_checkpoints(root):
    text = randomized(transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(**TEXT, **OLD_ROPE)))
    text.save_pretrained(root / "text")
    text.to(torch.bfloat16).save_pretrained(root / "sharded-bf16", max_shard_size=20_000)
    old = {"model_type": "gemma3_text", **TEXT, **OLD_ROPE, "sliding_window_pattern": 3}
    rewritten(root / "text", root / "spelling-4-with-head", old, head="model.embed_tokens.weight")

    config = transformers.Gemma3Config(text_config=TEXT | OLD_ROPE, vision_config=VISION, mm_tokens_per_image=1)
    randomized(transformers.Gemma3ForConditionalGeneration(config)).save_pretrained(root / "multimodal")
    names = safetensors.torch.load_file(root / "multimodal/model.safetensors")
    assert "language_model.model.norm.weight" in names
    old = {"model_type": "gemma3", "text_config": TEXT | OLD_ROPE, "vision_config": VISION, "mm_tokens_per_image": 1}
    rewritten(root / "multimodal", root / "multimodal-spelling-4", old)
    rewritten(root / "multimodal", root / "multimodal-new-names", rename=_new_name)


def _new_name(name):
    return "model." + name.replace("language_model.model.", "language_model.")


def answers(folder, prompt):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"], report
    with torch.no_grad():
        tokens = model.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)
        np.save(folder.with_suffix(".npy"), model(tokens).logits[0].numpy())
    return {"prompt_tokens": prompt, "tokens": tokens[0, len(prompt) :].tolist()}


torch.manual_seed(0)
root, prompt = Path(sys.argv[1]), sys.argv[2]
make_checkpoints(root)
results = {}
for folder in sorted(path for path in root.iterdir() if (path / "config.json").exists()):
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder if folder.name.startswith("export") else root / "export"
    )
    results[folder.name] = answers(folder, tokenizer(prompt)["input_ids"])
(root / "answers.json").write_text(json.dumps(results))
