# Turns any experiment into a short run on this machine. It is applied last, wherever it is on the command line.
# The method, compression, failure policy, chaos and optimizer stay as they are. A syncer keeps at most two shards.
defaults:  # these replace the run's own model, data and platform
  - /model@model: tiny
  - /model@model_with_experts: tiny_moe
  - /data@data: stdlib
  - /platform@platform: local
  - _self_

# These are upper limits. A setting that is already below its limit is kept.
islands: null  # the most islands; null: as many as this machine's cores and free memory allow
axis_size: 2  # the most devices along each mesh axis
hosts: 1  # the most processes per island
batch_size: 8  # the most sequences per island per step
microbatches: 2  # upper limit on train.microbatches
seq_len: 64  # upper limit on train.seq_len
tokens: 400_000  # upper limit on the token budget
eval_count: 4  # upper limit on eval.count
eval_tokens: 16_384  # upper limit on eval.tokens
checkpoint_seconds: 30  # upper limit on checkpoint.every_seconds
