# Tokens written by `diloco data prepare`, or files of token ids such as nanoGPT's .bin and NumPy's .npy.
name: tokens
paths: ???  # a prepared folder, or a file, folder or glob of token ids, local or a URL; or a list of them
weights: null  # relative share of training for each entry of `paths`; null: in proportion to their sizes
stages: []  # later weights, each from a share of the budget on, as in [{at_share: 0.9, weights: [1, 4]}]
eval_paths: null  # your own held-out tokens, each entry reported by name; null: hold out the share `held_out`
tokenizer: null  # the tokenizer that made the ids; null: the one stored in a prepared folder
document_token: null  # the token between documents in files of ids; null: the tokenizer's own, such as <|endoftext|>
dtype: auto  # of the ids in a file with no header: uint16, uint32, int32 or int64; auto: the smallest that fits
held_out: 0.02  # share of the text that is held out for evaluation and never trained on
held_out_by: documents  # how the held-out share is taken; documents: as whole ones where it can; sequences: by position
block_size: 32  # sequences per block; the syncer leases data to islands in blocks
cache: ${oc.env:XDG_CACHE_HOME,'~/.cache'}/diloco/data  # the folder or URL where prepared tokens are kept
auto_prepare_mb: 500  # `train` copies up to this many MB of token files itself; for more, run `diloco data prepare`
