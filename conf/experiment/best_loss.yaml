# @package _global_
# The lowest loss that we know for the default job: Muon, small batches, and half the bits nearly twice as often.
defaults:
  - override /optimizer: muon
  - override /compression: int2

train:
  batch_size: 2

optimizer:
  lr: 0.01
  momentum: 0.85
  weight_decay: 0.1
  warmup_share: 0.1

method:  # a round must fit into fewer steps, so this suits short links
  period: 13
  fragments: 13
  keep_progress: 0.6
  outer_lr: 1.0
  outer_momentum: 0.35
