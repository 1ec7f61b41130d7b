# 0.1M parameters on bytes: trains in a minute on a laptop.
_target_: diloco_cli.models.gemma3.Gemma3Config  # the dataclass that defines the architecture
name: tiny
vocab_size: 264  # rows of the embedding; it must be at least the tokenizer's vocabulary size
layers: 2  # number of transformer layers
width: 64  # width of the residual stream
mlp_width: 192  # hidden width of each layer's MLP
heads: 2  # number of query heads
kv_heads: 2  # number of key/value heads
head_size: 32  # dimension of each attention head
query_scalar: 32  # queries are divided by the square root of this
window: 64  # tokens that a local (sliding-window) layer attends to, including the current one
global_every: 2  # every n-th layer is global and attends to the whole document
rope_local_base: 10_000  # base of the RoPE frequencies in local layers
rope_global_base: 1_000_000  # base of the RoPE frequencies in global layers
rope_global_divisor: 1  # RoPE positions are divided by this in global layers
scan: false  # true compiles one layer and loops over it; false unrolls the layers
