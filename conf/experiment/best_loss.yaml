# @package _global_
# A lower loss for the default job: a quarter of the batch, and so four times the steps, with half the bits.
defaults:
  - override /compression: int2

train:
  batch_size: 2
