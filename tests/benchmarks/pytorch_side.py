"""PyTorch's side of the benchmarks, in its own environment. It prints the time at which each step or token ends."""

import json
import sys
import time
from pathlib import Path

import torch
import transformers


def train(steps, batch, length, dtype="float32"):
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-4, fused=True)
    model.train()
    for _ in range(int(steps)):
        tokens = torch.randint(model.config.vocab_size, (int(batch), int(length)))
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(time.time())


def adapt(*sizes):
    import peft  # here, so that the other jobs do not wait for it

    peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    train(*sizes)


def answer(conversations):
    """Prints the answers instead."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    inputs = tokenizer.apply_chat_template(
        json.loads(conversations), add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    tokens = model.generate(**inputs, max_new_tokens=48, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    print(json.dumps(tokenizer.batch_decode(tokens, skip_special_tokens=True)))


class Clock(transformers.generation.BaseStreamer):
    def put(self, _):
        print(time.time())

    def end(self):
        pass


def sample(count, prompt):
    inputs = transformers.AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")
    model.generate(**inputs, max_new_tokens=int(count), do_sample=False, streamer=Clock())


@torch.inference_mode()
def evaluate(file, sequences, length):
    """Prints the loss instead."""
    count = int(sequences) * int(length)
    text = Path(file).read_text()[: 8 * count]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")["input_ids"][0, :count]
    batches = tokens.reshape(int(sequences), 1, int(length))
    print(sum(model(batch, labels=batch, use_cache=False).loss.item() for batch in batches) / len(batches))


def complete(file, count):
    """Prints the continuations instead."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left", pad_token="<|endoftext|>")
    prompts = sorted(json.loads(Path(file).read_text()), key=len)
    for first in range(0, len(prompts), 32):
        inputs = tokenizer(prompts[first : first + 32], padding=True, return_tensors="pt")
        print(tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=int(count), do_sample=False)))


def save(folder):
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)


verb, name, *arguments = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
{job.__name__: job for job in (train, adapt, answer, sample, evaluate, complete, save)}[verb](*arguments)
