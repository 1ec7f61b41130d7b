# Llama 3.2 1B: 1,235,814,400 parameters.
defaults:
  - tiny_llama
  - _self_

name: llama3_1b
default_tokenizer: meta-llama/Llama-3.2-1B  # what data.tokenizer=auto takes
vocab_size: 128_256
layers: 16
width: 2048
mlp_width: 8192
heads: 32
kv_heads: 8
head_size: 64
rope_base: 500_000
rope_divisor: 32
rope_ramp: [8192, 1, 4]
scan: true
