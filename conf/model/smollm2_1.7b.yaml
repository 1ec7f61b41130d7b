# SmolLM2 1.7B: 1,711,376,384 parameters.
defaults:
  - tiny_llama
  - _self_

name: smollm2_1.7b
default_tokenizer: HuggingFaceTB/SmolLM2-135M  # what data.tokenizer=auto takes
vocab_size: 49_152
layers: 24
width: 2048
mlp_width: 8192
heads: 32
kv_heads: 32
head_size: 64
rope_base: 130_000
scan: true
