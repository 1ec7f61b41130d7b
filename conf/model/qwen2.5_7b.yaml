# Qwen2.5 7B: 7,615,616,512 parameters.
defaults:
  - tiny_llama
  - _self_

name: qwen2.5_7b
default_tokenizer: Qwen/Qwen2.5-0.5B  # what data.tokenizer=auto takes
family: qwen2
vocab_size: 152_064
layers: 28
width: 3584
mlp_width: 18_944
heads: 28
kv_heads: 4
head_size: 128
tied_head: false
norm_eps: 1.0e-6
rope_base: 1_000_000
scan: true
