# 2.25 bits per value: blocks of 64 at four levels, scaled by their RMS. Costs some quality.
codec: int2
