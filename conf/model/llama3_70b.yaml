# Llama 3.1 70B: 70,553,706,496 parameters.
defaults:
  - tiny_llama
  - _self_

name: llama3_70b
default_tokenizer: meta-llama/Llama-3.2-1B  # what data.tokenizer=auto takes
vocab_size: 128_256
layers: 80
width: 8192
mlp_width: 28_672
heads: 64
kv_heads: 8
head_size: 128
tied_head: false
rope_base: 500_000
rope_divisor: 8
rope_ramp: [8192, 1, 4]
scan: true
