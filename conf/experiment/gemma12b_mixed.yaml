# @package _global_
# The gemma12b experiment on a mix of v5p and v6e islands.
defaults:
  - gemma12b
  - _self_
  - override /topology: us_mixed
