# @package _global_
# Gemma 3 12B on eight islands in four regions, with int4 over links of 2 to 5 Gbit/s.
defaults:
  - override /model: gemma3_12b
  - override /mesh: fsdp_tp
  - override /topology: us_v5p
  - override /data: text
  - override /optimizer: adamw
  - override /platform: gke

# A launch also needs data, a container image, clusters and a run.dir. A site config can provide all of them.
data:
  tokenizer: null
  held_out: 0.001
  block_size: 1024

train:
  tokens: 240_000_000_000  # 20 tokens per parameter
  batch_size: 128
  seq_len: 4096

eval:
  count: 100
  tokens: 4_194_304

checkpoint:
  every_seconds: 900
  anchors_dir: /var/tmp/diloco  # on GKE, a folder of the node, which outlasts a restart

failure:
  startup_seconds: 1800
  progress_seconds: 900  # restoring the optimizer state delays a step
  outage_seconds: 3600
  claim_seconds: 30

optimizer:  # the usual values at this scale
  lr: 3.0e-4
  weight_decay: 0.1
  b1: 0.9
  b2: 0.95
  warmup_share: 0.02
  schedule: cosine
  final_lr_share: 0.1
