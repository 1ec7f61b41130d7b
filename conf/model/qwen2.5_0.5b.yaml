# Qwen2.5 0.5B: 494,032,768 parameters.
defaults:
  - tiny_llama
  - _self_

name: qwen2.5_0.5b
default_tokenizer: Qwen/Qwen2.5-0.5B  # what data.tokenizer=auto takes
family: qwen2
vocab_size: 151_936
layers: 24
width: 896
mlp_width: 4864
heads: 14
kv_heads: 2
head_size: 64
norm_eps: 1.0e-6
rope_base: 1_000_000
scan: true
