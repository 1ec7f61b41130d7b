# Mistral 7B v0.3: 7,248,023,552 parameters.
defaults:
  - tiny_llama
  - _self_

name: mistral_7b
default_tokenizer: mistralai/Mistral-7B-v0.3  # what data.tokenizer=auto takes
family: mistral
vocab_size: 32_768
layers: 32
width: 4096
mlp_width: 14_336
heads: 32
kv_heads: 8
head_size: 128
tied_head: false
rope_base: 1_000_000
scan: true
