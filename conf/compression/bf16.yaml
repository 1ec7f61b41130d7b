# 16 bits per value: plain bfloat16.
defaults:
  - int4
  - _self_

codec: bf16
