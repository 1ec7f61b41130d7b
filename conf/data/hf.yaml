# Hugging Face datasets, streamed once into prepared tokens. Needs the `hf` extra.
defaults:
  - stdlib
  - _self_

name: hf
paths: ???  # a dataset's name or folder, or a list of them
weights: null  # the share of training for each of `paths`; null: they are one corpus
subset: null  # null: the dataset's default
split: train  # of the dataset
revision: null  # a branch, tag or commit; null: the newest when it is first prepared
field: text  # of a row; a.b reaches inside one
