# The source of the running Python's standard library: real text, with no download.
name: stdlib
tokenizer: bytes  # UTF-8 bytes, plus one token that starts a document
held_out: 0.02  # share of the text that is never trained on
block_size: 32  # sequences in a block, the unit that the syncer leases to islands
