# Your own files: plain text, JSON Lines or Parquet, compressed or not.
defaults:
  - stdlib
  - _self_

name: text
paths: ???  # a file, folder or glob, local or a URL such as gs://; or a list of them
weights: null  # the share of training for each of `paths`; null: they are one corpus
format: auto  # text, jsonl or parquet; auto: by each file's extension, and text if it is none of those
field: text  # of a JSON or Parquet record; a.b reaches inside one
encoding: utf-8  # of files without a byte-order mark
max_expansion: 500  # times its size that a compressed file may expand to, beyond its first 32 MiB
