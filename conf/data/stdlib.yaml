# The source code of Python's standard library: real text that needs no download. data=text and data=hf extend this.
name: stdlib
tokenizer: auto  # bytes, a tokenizer.json or its folder, or a name on the Hugging Face hub; auto: the model's own
document_token: null  # the token put before each document; null: the tokenizer's own, such as <bos>
end_token: auto  # the token put after each document; auto: the tokenizer's end of text, if it differs; null: none
parse_special_tokens: false  # true: text that spells a special token, such as <|im_start|>, becomes that token
reader_version: 2  # 1: choose formats and tokenize as for runs of spec format 1, which keep this value
held_out: 0.02  # share of the text that is held out for evaluation and never trained on
held_out_by: documents  # how the held-out share is taken; documents: as whole ones where it can; sequences: by position
block_size: 32  # sequences per block; the syncer leases data to islands in blocks
cache: ${oc.env:XDG_CACHE_HOME,'~/.cache'}/diloco/data  # the folder or URL where prepared tokens are kept
auto_prepare_mb: 500  # `train` tokenizes up to this many MB of text itself; for more, run `diloco data prepare`
