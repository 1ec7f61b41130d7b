"""Saves the loss, the rewards and the gradients that TRL's DPOTrainer computes for each file of pairs."""

import json
import sys
from pathlib import Path

import datasets
import numpy as np
import transformers
import trl

root = Path(sys.argv[1])
for file in root.glob("*.jsonl"):
    policy, reference = (transformers.AutoModelForCausalLM.from_pretrained(root / name) for name in ("policy", "base"))
    records = list(map(json.loads, file.read_text().splitlines()))
    settings = trl.DPOConfig(
        root / "out", beta=0.3, use_cpu=True, bf16=False, report_to=[], gradient_checkpointing=False
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(root / "base")
    data = datasets.Dataset.from_list(records)
    trainer = trl.DPOTrainer(policy, reference, settings, train_dataset=data, processing_class=tokenizer)
    loss = trainer.compute_loss(trainer.model.train(), trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    rewards = {name: trainer._metrics["train"][f"rewards/{name}"][0] for name in ("margins", "accuracies")}
    gradients = {name: parameter.grad for name, parameter in policy.named_parameters()}
    np.savez(file.with_suffix(".npz"), loss=loss.item(), **rewards, **gradients)
