# Qwen3 30B-A3B: 30,532,122,624 parameters, 3.4B of them active.
defaults:
  - tiny_llama
  - _self_

name: qwen3_30b_a3b
default_tokenizer: Qwen/Qwen3-0.6B-Base  # what data.tokenizer=auto takes
family: qwen3_moe
vocab_size: 151_936
layers: 48
width: 2048
mlp_width: 6144
heads: 32
kv_heads: 4
head_size: 128
tied_head: false
norm_eps: 1.0e-6
rope_base: 1_000_000
experts: 128
experts_per_token: 8
expert_width: 768
normalize_shares: true
balance_weight: 0.001
scan: true
