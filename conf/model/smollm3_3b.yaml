# SmolLM3 3B: 3,075,098,624 parameters.
defaults:
  - tiny_llama
  - _self_

name: smollm3_3b
default_tokenizer: HuggingFaceTB/SmolLM3-3B-Base  # what data.tokenizer=auto takes
family: smollm3
vocab_size: 128_256
layers: 36
width: 2048
mlp_width: 11_008
heads: 16
kv_heads: 4
head_size: 128
norm_eps: 1.0e-6
rope_base: 5_000_000
rope_layers: [true, true, true, false]
scan: true
