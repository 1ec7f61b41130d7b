# 4.25 bits per value: blocks of 64 integers that share a bf16 scale.
codec: int4  # the encoding of contributions
download: null  # the encoding of updates, by name or as a plug-in; null: the same
error_feedback: 0  # share of what compression left out that an island adds to its next contribution
