# Conversations in JSON, CSV, Parquet or Arrow files. The loss is on the assistant's turns only.
name: chat
paths: ???  # a file, folder or glob, local or a URL such as gs:// or s3://; or a list of them
weights: null  # relative share of training for each entry of `paths`; null: treat them as one corpus
stages: []  # later weights, each from a share of the budget on, as in [{at_share: 0.9, weights: [1, 4]}]
eval_paths: null  # your own held-out files, each entry reported by name; null: hold out the share `held_out`
exclude:  # names of files that folders and globs leave out, in any letter case, such as a README
  [README, README.*, LICENSE, LICENSE.*, dataset_info*.json, dataset_dict.json, state.json, _SUCCESS, _*metadata,
   Thumbs.db, desktop.ini, ~$*]
format: auto  # jsonl, json, csv, parquet or arrow; auto: by each file's name or first bytes, and otherwise JSON
fields: null  # the field that holds the turns, or [PROMPT,ANSWER]; null: the usual names, such as messages
template: null  # a file with a Jinja chat template, or a model to take it from; null: the tokenizer's own
too_long: auto  # for conversations over train.seq_len: cut or drop; auto: cut up to 5% of them, and refuse more
tokenizer: auto  # bytes, a tokenizer.json or its folder, or a name on the Hugging Face hub; auto: the model's own
held_out: 0.02  # share of the sequences that is held out for evaluation and never trained on
block_size: 8  # sequences per block; the syncer leases data to islands in blocks
csv_quotes: auto  # true: quotation marks enclose cells; false: they are text; auto: true, but refuse a doubtful TSV
skip_bad_records: false  # true: skip and count records that cannot be read, instead of stopping
encoding: utf-8  # the text encoding of files that have no byte-order mark
max_expansion: 500  # the largest decompression ratio allowed for a file, checked once its output exceeds 32 MiB
cache: ${oc.env:XDG_CACHE_HOME,'~/.cache'}/diloco/data  # the folder or URL where prepared tokens are kept
auto_prepare_mb: 500  # `train` tokenizes up to this many MB of text itself; for more, run `diloco data prepare`
