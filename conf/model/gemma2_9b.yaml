# Gemma 2 9B: 9,241,705,984 parameters.
defaults:
  - tiny_llama
  - _self_

name: gemma2_9b
default_tokenizer: google/gemma-2-2b  # what data.tokenizer=auto takes
family: gemma2
vocab_size: 256_000
layers: 42
width: 3584
mlp_width: 14_336
heads: 16
kv_heads: 8
head_size: 256
norm_eps: 1.0e-6
activation: gelu_tanh
query_scalar: 256
score_cap: 50
logit_cap: 30
window: 4096
window_layers: [true, false]
scan: true
