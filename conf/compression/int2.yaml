# 2.25 bits per value: blocks of 64 values, rounded to four levels scaled by the block's RMS. It costs some quality.
defaults:
  - int4
  - _self_

codec: int2
