# @package _global_
# Pretrains SmolLM2 360M on your text, over SSH, on an H100, an A100 and an RTX 4090 in three places.
defaults:
  - override /model: smollm2_360m
  - override /topology: rented
  - override /data: text
  - override /platform: ssh

# A launch also needs data.paths and each pool's hosts.
data:
  tokenizer: HuggingFaceTB/SmolLM2-135M  # the family has one
  held_out: 0.001
  block_size: 256

train:
  tokens: 7_200_000_000  # 20 tokens per parameter, or about 30 GB of text; for a shorter text, set train.epochs
  seq_len: 2048

eval:
  count: 20
  tokens: 1_048_576

checkpoint:
  every_seconds: 600

plan:
  storage_price_per_gb_month: 0.023

failure:
  outage_seconds: 900
  claim_seconds: 30
