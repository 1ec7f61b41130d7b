# Qwen3 4B: 4,022,468,096 parameters.
defaults:
  - tiny_llama
  - _self_

name: qwen3_4b
default_tokenizer: Qwen/Qwen3-0.6B-Base  # what data.tokenizer=auto takes
family: qwen3
vocab_size: 151_936
layers: 36
width: 2560
mlp_width: 9728
heads: 32
kv_heads: 8
head_size: 128
norm_eps: 1.0e-6
rope_base: 1_000_000
scan: true
