# Tokens written by `diloco data prepare`.
name: tokens
paths: ???  # a folder or URL, or a list of them
weights: null  # relative share of training for each entry of `paths`; null: in proportion to their sizes
tokenizer: null  # null: the tokenizer stored with the tokens; one that you name must be identical to it
held_out: 0.02  # share of the text that is held out for evaluation and never trained on
block_size: 32  # sequences per block; the syncer leases data to islands in whole blocks
