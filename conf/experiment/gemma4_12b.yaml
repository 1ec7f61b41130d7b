# @package _global_
# Gemma 4 12B, with the fleet and the settings of gemma12b.
defaults:
  - gemma12b
  - override /model: gemma4_12b
  - override /mesh: fsdp  # its global layers have one key/value head, which tensor parallelism cannot split
  - _self_
