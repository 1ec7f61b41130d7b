# Your own text files. Each file is one document.
name: text
paths: ???  # a file, folder or glob, or a list of them
encoding: utf-8  # of files without a byte-order mark
tokenizer: bytes  # UTF-8 bytes, plus one token that starts a document
held_out: 0.02  # share of the text that is never trained on
block_size: 32  # sequences in a block, the unit that the syncer leases to islands
