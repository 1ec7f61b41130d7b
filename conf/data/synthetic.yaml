# Random bytes with nothing to learn, for measuring speed.
name: synthetic
tokenizer: bytes
held_out: 0.02  # share of the data that is held out for evaluation and never trained on
block_size: 32  # sequences per block; the syncer leases data to islands in blocks
