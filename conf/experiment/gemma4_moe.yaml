# @package _global_
# Gemma 4 26B-A4B, which has 128 experts, on the fleet of gemma12b.
defaults:
  - gemma12b
  - override /model: gemma4_26b_a4b
  - override /mesh: fsdp
  - _self_

mesh:
  expert: 4

# It has twice the 12B's parameters to send, and a third of its arithmetic to hide them behind.
train:
  batch_size: 256
  microbatches: 2
