# 8.25 bits per value: blocks of 64 integers that share a bf16 scale.
defaults:
  - int4
  - _self_

codec: int8
