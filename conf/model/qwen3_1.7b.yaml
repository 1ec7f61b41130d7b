# Qwen3 1.7B: 1,720,574,976 parameters.
defaults:
  - tiny_llama
  - _self_

name: qwen3_1.7b
default_tokenizer: Qwen/Qwen3-0.6B-Base  # what data.tokenizer=auto takes
family: qwen3
vocab_size: 151_936
layers: 28
width: 2048
mlp_width: 6144
heads: 16
kv_heads: 8
head_size: 128
norm_eps: 1.0e-6
rope_base: 1_000_000
scan: true
