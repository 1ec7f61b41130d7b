# What `diloco data prepare` has written.
name: tokens
paths: ???  # a folder or URL, or a list of them
weights: null  # the share of training for each of `paths`; null: by their sizes
tokenizer: null  # null: the one that is stored with the tokens; any other must be the same
held_out: 0.02  # share of the text that is never trained on
block_size: 32  # sequences in a block, the unit that the syncer leases to islands
