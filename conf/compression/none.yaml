# 32 bits per value: plain float32.
codec: none
