# 16 bits per value: plain bfloat16.
codec: bf16
