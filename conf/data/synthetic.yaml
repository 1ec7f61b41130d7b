# Random bytes, with nothing to learn: for measuring speed.
name: synthetic
tokenizer: bytes
held_out: 0.02  # share that is never trained on
block_size: 32  # sequences in a block, the unit that the syncer leases to islands
