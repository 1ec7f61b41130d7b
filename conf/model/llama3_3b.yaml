# Llama 3.2 3B: 3,212,749,824 parameters.
defaults:
  - tiny_llama
  - _self_

name: llama3_3b
default_tokenizer: meta-llama/Llama-3.2-1B  # what data.tokenizer=auto takes
vocab_size: 128_256
layers: 28
width: 3072
mlp_width: 8192
heads: 24
kv_heads: 8
head_size: 128
rope_base: 500_000
rope_divisor: 32
rope_ramp: [8192, 1, 4]
scan: true
