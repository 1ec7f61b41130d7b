# SmolLM2 360M: 361,821,120 parameters.
defaults:
  - tiny_llama
  - _self_

name: smollm2_360m
default_tokenizer: HuggingFaceTB/SmolLM2-135M  # what data.tokenizer=auto takes
vocab_size: 49_152
layers: 32
width: 960
mlp_width: 2560
heads: 15
kv_heads: 5
head_size: 64
rope_base: 100_000
scan: true
