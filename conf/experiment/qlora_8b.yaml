# @package _global_
# Tunes Qwen3 8B on your conversations with LoRA over a 4-bit base, on three rented 24 GB cards, over SSH.
defaults:
  - override /topology: three_4090
  - override /data: chat
  - override /adapter: lora
  - override /platform: ssh

# A launch also needs data.paths and topology.pools.cards.hosts.
init:
  source: Qwen/Qwen3-8B  # which also decides the model, the tokenizer and the chat template

adapter:
  rank: 16
  alpha: 32
  base_dtype: nf4

train:
  epochs: 2
  batch_size: 2
  seq_len: 8192

data:
  block_size: 1

eval:
  tokens: 262_144

checkpoint:
  every_seconds: 600

failure:
  outage_seconds: 900
  claim_seconds: 30
