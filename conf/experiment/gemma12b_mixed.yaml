# @package _global_
# The gemma12b run on v5p and v6e islands together.
defaults:
  - gemma12b
  - _self_
  - override /topology: us_mixed
