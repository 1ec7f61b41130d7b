# Gemma 2 2B: 2,614,341,888 parameters.
defaults:
  - tiny_llama
  - _self_

name: gemma2_2b
default_tokenizer: google/gemma-2-2b  # what data.tokenizer=auto takes
family: gemma2
vocab_size: 256_000
layers: 26
width: 2304
mlp_width: 9216
heads: 8
kv_heads: 4
head_size: 256
norm_eps: 1.0e-6
activation: gelu_tanh
query_scalar: 256
score_cap: 50
logit_cap: 30
window: 4096
window_layers: [true, false]
scan: true
