# A Llama of 0.1M parameters on bytes. Every model but Gemma 3 extends this file.
_target_: diloco_cli.models.decoder.DecoderConfig
name: tiny_llama
family: llama  # decides the norms, the biases and which other keys may be set; docs/models.md lists the families
vocab_size: 264
layers: 2
width: 64
mlp_width: 192
heads: 2
kv_heads: 2
head_size: 32
tied_head: true  # true: the logits come from the embedding table; false: from a table of their own
norm_eps: 1.0e-5  # added to the mean square in each norm
activation: silu  # of the MLP: silu, gelu, gelu_tanh or relu
attention_bias: false  # true adds a bias to the four projections of attention
mlp_bias: false  # true adds a bias to the MLP's projections
query_scalar: null  # queries are divided by the square root of this; null: of the head size
score_cap: null  # attention scores are kept within this by tanh; null: no cap
logit_cap: null  # logits are kept within this by tanh; null: no cap
window: null  # tokens that a local (sliding-window) layer attends to, including the current one; null: all are global
window_layers: [true]  # which layers are local, as a pattern that repeats
rope_base: 10_000  # base of the RoPE frequencies; null: no RoPE
rope_divisor: 1  # RoPE positions are divided by this
rope_ramp: null  # Llama 3's [original context, low factor, high factor], which spare high frequencies the divisor
rope_yarn: null  # the context that the model was trained with, to extend it by rope_divisor as YaRN does; null: no YaRN
rope_share: 1  # share of the RoPE frequencies, from the highest, that turn; Gemma 4 has less in its global layers
rope_local_base: null  # base in local layers, which then have no divisor; null: as in global layers
rope_layers: [true]  # which layers have RoPE, as a pattern that repeats
positions: null  # rows of a table of learned positions, and so the longest sequence; null: no table
global_head_size: null  # Gemma 4: the head size in global layers; null: model.head_size
global_kv_heads: null  # Gemma 4: the number of key/value heads in global layers; null: model.kv_heads
global_keys_are_values: false  # Gemma 4: true gives global layers one projection for their keys and values
shared_kv_layers: 0  # Gemma 4: this many last layers reuse the keys and values of the last earlier one of their kind
wide_shared_mlp: false  # Gemma 4: true doubles the MLP's width in those layers
layer_input_width: null  # Gemma 4: width of the embedding that each layer has of its own; null: none
experts: null  # number of experts in a layer; null: a dense model
experts_per_token: 1  # how many of them each token goes to
expert_width: null  # hidden width of an expert; null: model.mlp_width
expert_layers: [true]  # which layers have experts, as a pattern that repeats
normalize_shares: false  # true: the router's probabilities for a token's experts are scaled to add up to one
balance_weight: 0  # weight of the balance loss, which spreads the tokens over the experts
balance_each_layer: false  # true: each layer has a balance loss of its own; false: they are pooled, as in transformers
scan: false
