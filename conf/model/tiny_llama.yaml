# A Llama of 0.1M parameters on bytes. Every model but Gemma 3 extends this file.
_target_: diloco_cli.models.decoder.DecoderConfig
name: tiny_llama
family: llama  # llama, mistral, smollm3, qwen2, qwen3, olmo2, gemma2, gemma3 or gpt2: it decides the norms and biases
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
rope_local_base: null  # base in local layers, which then have no divisor; null: as in global layers
rope_layers: [true]  # which layers have RoPE, as a pattern that repeats
positions: null  # rows of a table of learned positions, and so the longest sequence; null: no table
scan: false
