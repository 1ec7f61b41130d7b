# The source of the running Python's standard library: real text, with no download. Other text builds on this file.
name: stdlib
tokenizer: bytes  # bytes, a tokenizer.json or its folder, or a name on the Hugging Face hub
document_token: null  # put before each document; null: the tokenizer's own, such as <bos>
held_out: 0.02  # share of the text that is never trained on
block_size: 32  # sequences in a block, the unit that the syncer leases to islands
cache: ${oc.env:XDG_CACHE_HOME,'~/.cache'}/diloco/data  # where prepared tokens are kept; a folder or URL
auto_prepare_mb: 500  # of text that `train` prepares by itself; more needs `diloco data prepare`
