# SmolLM2 135M: 134,515,008 parameters.
defaults:
  - tiny_llama
  - _self_

name: smollm2_135m
default_tokenizer: HuggingFaceTB/SmolLM2-135M  # what data.tokenizer=auto takes
vocab_size: 49_152
layers: 30
width: 576
mlp_width: 1536
heads: 9
kv_heads: 3
head_size: 64
rope_base: 100_000
