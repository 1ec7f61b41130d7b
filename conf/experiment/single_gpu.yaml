# @package _global_
# Gemma 3 270M with a byte-level vocabulary, as two islands on a machine with one GPU.
defaults:
  - override /model: gemma3_270m
  - override /topology: one_gpu

model:
  vocab_size: 384  # data=stdlib uses the byte tokenizer

train:
  tokens: 40_000_000
  batch_size: 32
  seq_len: 1024

eval:
  tokens: 131_072
