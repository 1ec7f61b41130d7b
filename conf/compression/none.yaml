# 32 bits per value: plain float32.
defaults:
  - int4
  - _self_

codec: none
