# Gemma 4 12B, text only.
defaults:
  - tiny_llama
  - _self_

name: gemma4_12b
default_tokenizer: google/gemma-4-26B-A4B  # what data.tokenizer=auto takes
family: gemma4_unified
vocab_size: 262_144
layers: 48
width: 3840
mlp_width: 15_360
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
global_kv_heads: 1
scan: true
