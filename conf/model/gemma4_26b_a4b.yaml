# Gemma 4 26B-A4B, text only.
defaults:
  - tiny_llama
  - _self_

name: gemma4_26b_a4b
default_tokenizer: google/gemma-4-26B-A4B  # what data.tokenizer=auto takes
family: gemma4
vocab_size: 262_144
layers: 30
width: 2816
mlp_width: 2112
heads: 16
kv_heads: 8
head_size: 256
norm_eps: 1.0e-6
activation: gelu_tanh
logit_cap: 30
window: 1024
window_layers: [true, true, true, true, true, false]
rope_base: 1_000_000
rope_share: 0.25
rope_local_base: 10_000
global_head_size: 512
global_keys_are_values: true
global_kv_heads: 2
experts: 128
experts_per_token: 8
expert_width: 704
normalize_shares: true
balance_weight: 0.001  # ours: the published config has none
balance_each_layer: true
scan: true
