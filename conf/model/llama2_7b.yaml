# Llama 2 7B: 6,738,415,616 parameters.
defaults:
  - tiny_llama
  - _self_

name: llama2_7b
default_tokenizer: meta-llama/Llama-2-7b-hf  # what data.tokenizer=auto takes
vocab_size: 32_000
layers: 32
width: 4096
mlp_width: 11_008
heads: 32
kv_heads: 32
head_size: 128
tied_head: false
scan: true
