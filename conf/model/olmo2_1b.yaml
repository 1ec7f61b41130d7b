# OLMo 2 1B: 1,484,916,736 parameters.
defaults:
  - tiny_llama
  - _self_

name: olmo2_1b
default_tokenizer: allenai/OLMo-2-1124-7B  # what data.tokenizer=auto takes
family: olmo2
vocab_size: 100_352
layers: 16
width: 2048
mlp_width: 8192
heads: 16
kv_heads: 16
head_size: 128
tied_head: false
norm_eps: 1.0e-6
rope_base: 500_000
scan: true
