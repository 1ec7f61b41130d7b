# Llama 3.1 8B: 8,030,261,248 parameters.
defaults:
  - tiny_llama
  - _self_

name: llama3_8b
default_tokenizer: meta-llama/Llama-3.2-1B  # what data.tokenizer=auto takes
vocab_size: 128_256
layers: 32
width: 4096
mlp_width: 14_336
heads: 32
kv_heads: 8
head_size: 128
tied_head: false
rope_base: 500_000
rope_divisor: 8
rope_ramp: [8192, 1, 4]
scan: true
