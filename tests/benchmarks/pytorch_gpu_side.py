"""PyTorch's side of `just gpu pytorch`: compiled, in bf16, with fused AdamW. It prints when each step ends."""

import json
import sys
import time

import torch
import transformers

config, device, *sizes = sys.argv[1:]
steps, batch, length = map(int, sizes)
with torch.device(device):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**json.loads(config)))
model.float().train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


@torch.compile
def loss_of(tokens):
    with torch.autocast(device, torch.bfloat16):
        return model(tokens, labels=tokens, use_cache=False).loss


for _ in range(steps):
    loss = loss_of(torch.randint(model.config.vocab_size, (batch, length), device=device))
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    loss.item()  # as an island reads its own
    print(time.time())
