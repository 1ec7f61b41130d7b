# OLMo 2 7B: 7,298,617,344 parameters.
defaults:
  - tiny_llama
  - _self_

name: olmo2_7b
default_tokenizer: allenai/OLMo-2-1124-7B  # what data.tokenizer=auto takes
family: olmo2
vocab_size: 100_352
layers: 32
width: 4096
mlp_width: 11_008
heads: 32
kv_heads: 32
head_size: 128
tied_head: false
norm_eps: 1.0e-6
rope_base: 500_000
scan: true
