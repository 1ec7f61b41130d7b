# OLMoE 1B-7B: 6,919,161,856 parameters, 1.3B of them active.
defaults:
  - tiny_llama
  - _self_

name: olmoe_1b_7b
default_tokenizer: allenai/OLMoE-1B-7B-0924  # what data.tokenizer=auto takes
family: olmoe
vocab_size: 50_304
layers: 16
width: 2048
mlp_width: 1024
heads: 16
kv_heads: 16
head_size: 128
tied_head: false
experts: 64
experts_per_token: 8
balance_weight: 0.01
scan: true
