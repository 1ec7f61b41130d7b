# Hugging Face datasets, which are streamed once and stored as tokens. This needs the `hf` extra.
defaults:
  - stdlib
  - _self_

name: hf
paths: ???  # a dataset's name or folder, or a list of them
weights: null  # relative share of training for each entry of `paths`; null: treat them as one corpus
stages: []  # later weights, each from a share of the budget on, as in [{at_share: 0.9, weights: [1, 4]}]
subset: null  # the subset of the dataset; null: its default subset
split: train  # the split of the dataset to read
revision: null  # a branch, tag or commit; null: the newest at the time the data is first prepared
field: text  # the field of a row that holds the text; a.b selects a nested field
skip_bad_records: false  # true: skip and count records that cannot be read, instead of stopping
