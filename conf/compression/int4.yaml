# 4.25 bits per value: blocks of 64 integers that share a bf16 scale.
codec: int4  # the encoding of both contributions and updates
