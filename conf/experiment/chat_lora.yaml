# @package _global_
# Tunes SmolLM2-135M-Instruct on your conversations (data.paths) with LoRA, as two islands on this machine.
defaults:
  - override /topology: two_local
  - override /data: chat
  - override /adapter: lora

init:
  source: HuggingFaceTB/SmolLM2-135M-Instruct  # which also decides the model, the tokenizer and the chat template

train:
  epochs: 2
  batch_size: 1
  seq_len: 512

data:
  held_out: 0.05
  block_size: 1

eval:
  count: 2
  tokens: 8192

optimizer:  # the rate follows the model and the adapter: here 2e-3, or 1e-4 with adapter=none
  b1: 0.9
  b2: 0.95
  weight_decay: 0.01
  warmup_share: 0.1
