# GPT-2, the smallest size: 124,439,808 parameters.
defaults:
  - tiny_llama
  - _self_

name: gpt2
default_tokenizer: openai-community/gpt2  # what data.tokenizer=auto takes
family: gpt2
vocab_size: 50_257
layers: 12
width: 768
mlp_width: 3072
heads: 12
kv_heads: 12
head_size: 64
activation: gelu_tanh
rope_base: null
positions: 1024
