# 0.44 bits per value upwards: the largest values of each block, and the rest later. After SparseLoCo (2508.15706).
codec: sparse
block: 256  # values in a block of the sparse codec
keep: 8  # how many of them are sent, at 4 bits each and with their places
error_feedback: 0.95
download: int4
