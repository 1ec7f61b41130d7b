"""PyTorch's side of pytorch.py, in an environment of its own. It prints the time at which each step or token ends."""

import sys
import time

import torch
import transformers


def train(steps, batch, length):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    model.train()
    for _ in range(int(steps)):
        tokens = torch.randint(model.config.vocab_size, (int(batch), int(length)))
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(time.time())


class Clock(transformers.generation.BaseStreamer):
    def put(self, _):
        print(time.time())

    def end(self):
        pass


def sample(count, prompt):
    inputs = transformers.AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")
    model.generate(**inputs, max_new_tokens=int(count), do_sample=False, streamer=Clock())


verb, name, *arguments = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
{"train": train, "sample": sample}[verb](*arguments)
