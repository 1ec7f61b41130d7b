"""Prints the seconds of each step of TRL's DPOTrainer but the first. It runs in an environment of its own."""

import itertools
import json
import sys
import time
from pathlib import Path

import datasets
import peft
import transformers
import trl

model, data, settings = sys.argv[1:]
step_ends = []


class Clock(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        step_ends.append(time.monotonic())


trainer = trl.DPOTrainer(
    transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32"),
    args=trl.DPOConfig("trl", use_cpu=True, bf16=False, report_to=[], save_strategy="no", **json.loads(settings)),
    train_dataset=datasets.Dataset.from_list(list(map(json.loads, Path(data).read_text().splitlines()))),
    processing_class=transformers.AutoTokenizer.from_pretrained(model),
    peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
    callbacks=[Clock()],
)
trainer.train()
print(json.dumps([later - earlier for earlier, later in itertools.pairwise(step_ends)]))
