# Your own files: plain text, JSON, CSV, Parquet or Arrow, compressed or not.
defaults:
  - stdlib
  - _self_

name: text
paths: ???  # a file, folder or glob, local or a URL such as gs:// or s3://; or a list of them
weights: null  # relative share of training for each entry of `paths`; null: treat them as one corpus
stages: []  # later weights, each from a share of the budget on, as in [{at_share: 0.9, weights: [1, 4]}]
eval_paths: null  # your own held-out files, each entry reported by name; null: hold out the share `held_out`
exclude:  # names of files that folders and globs leave out, in any letter case, such as a README
  [README, README.*, LICENSE, LICENSE.*, dataset_info*.json, dataset_dict.json, state.json, _SUCCESS, _*metadata,
   Thumbs.db, desktop.ini, ~$*]
format: auto  # text, jsonl, json, csv, parquet or arrow; auto: by each file's name or first bytes, and otherwise text
field: text  # the field or column of a record that holds the text; a.b selects a nested field
separator: null  # what divides a text file into documents, such as <|endoftext|> or \n\n; null: a file is one document
csv_quotes: auto  # true: quotation marks enclose cells; false: they are text; auto: true, but refuse a doubtful TSV
skip_bad_records: false  # true: skip and count records that cannot be read, instead of stopping
encoding: utf-8  # the text encoding of files that have no byte-order mark
max_expansion: 500  # the largest decompression ratio allowed for a file, checked once its output exceeds 32 MiB
