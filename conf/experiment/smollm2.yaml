# @package _global_
# Continues the pretrained SmolLM2-135M on your text (data.paths), as two islands on this machine. Needs 13 GB.
defaults:
  - override /topology: two_local
  - override /data: text

init:
  source: HuggingFaceTB/SmolLM2-135M  # which also decides the model and the tokenizer

train:
  tokens: 65_536
  batch_size: 2
  seq_len: 256

eval:
  count: 2
  tokens: 8192

checkpoint:
  every_seconds: 120
  keep: 1

optimizer:
  lr: 2.0e-4
  b1: 0.9
  b2: 0.95
  weight_decay: 0.01
  warmup_share: 0.1
