# Mixtral 8x7B: 46,702,792,704 parameters, 12.9B of them active.
defaults:
  - tiny_llama
  - _self_

name: mixtral_8x7b
default_tokenizer: mistralai/Mixtral-8x7B-v0.1  # what data.tokenizer=auto takes
family: mixtral
vocab_size: 32_000
layers: 32
width: 4096
mlp_width: 14_336
heads: 32
kv_heads: 8
head_size: 128
tied_head: false
rope_base: 1_000_000
experts: 8
experts_per_token: 2
normalize_shares: true
balance_weight: 0.02
scan: true
