# 16 bits per value.
codec: bf16
