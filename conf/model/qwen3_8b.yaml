# Qwen3 8B: 8,190,735,360 parameters.
defaults:
  - tiny_llama
  - _self_

name: qwen3_8b
default_tokenizer: Qwen/Qwen3-0.6B-Base  # what data.tokenizer=auto takes
family: qwen3
vocab_size: 151_936
layers: 36
width: 4096
mlp_width: 12_288
heads: 32
kv_heads: 8
head_size: 128
tied_head: false
norm_eps: 1.0e-6
rope_base: 1_000_000
scan: true
