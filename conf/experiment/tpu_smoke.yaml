# @package _global_
# A cheap first run on TPUs: two small slices train on data=stdlib, and one island is killed during the run.
defaults:
  - override /model: gemma3_270m
  - override /topology: two_v5e
  - override /chaos: kill_island
  - override /platform: gke

# A launch also needs a container image, a cluster and a run.dir. A site config can provide all of them.
model:
  vocab_size: 384  # data=stdlib uses the byte tokenizer

train:
  epochs: 27  # about 300M tokens, so that the killed island has time to come back
  batch_size: 128
  seq_len: 1024

eval:
  tokens: 131_072
