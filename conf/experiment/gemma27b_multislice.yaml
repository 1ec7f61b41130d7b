# @package _global_
# Gemma 3 27B on four islands of two slices each. Only the data axis crosses slices.
defaults:
  - gemma12b
  - _self_
  - override /model: gemma3_27b
  - override /topology: us_multislice

mesh:
  tensor: 4

train:
  tokens: 540_000_000_000  # 20 tokens per parameter
  batch_size: 256
  microbatches: 2

optimizer:
  lr: 2.0e-4
