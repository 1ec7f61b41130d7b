# Your own files: plain text, JSON Lines or Parquet, compressed or not.
defaults:
  - stdlib
  - _self_

name: text
paths: ???  # a file, folder or glob, local or a URL such as gs://; or a list of them
weights: null  # relative share of training for each entry of `paths`; null: treat them as one corpus
format: auto  # text, jsonl or parquet; auto: chosen by each file's extension, with text as the fallback
field: text  # the field of a JSON or Parquet record that holds the text; a.b selects a nested field
encoding: utf-8  # the text encoding of files that have no byte-order mark
max_expansion: 500  # the largest decompression ratio allowed for a file, checked once its output exceeds 32 MiB
