# @package _global_
# Llama 3 70B on four islands in two regions. No usual machine holds its syncer, so that has eight shards.
defaults:
  - gemma12b
  - _self_
  - override /model: llama3_70b
  - override /topology: us_70b

mesh:
  tensor: 4

train:
  tokens: 1_400_000_000_000  # 20 tokens per parameter
  batch_size: 256

checkpoint:
  every_seconds: 1800

optimizer:
  lr: 1.5e-4
