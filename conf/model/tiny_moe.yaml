# A Mixtral of 0.3M parameters on bytes, with as many active ones as tiny_llama.
defaults:
  - tiny_llama
  - _self_

name: tiny_moe
family: mixtral
mlp_width: 96
experts: 8
experts_per_token: 2
normalize_shares: true
balance_weight: 0.01
balance_each_layer: true
