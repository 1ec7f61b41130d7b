# A byte-level model with 4M parameters, large enough to measure speed and traffic.
_target_: diloco_cli.models.gemma3.Gemma3Config
name: small
vocab_size: 512
layers: 4
width: 256
mlp_width: 1024
heads: 4  # number of query heads
kv_heads: 2  # number of key/value heads
head_size: 64
query_scalar: 64  # queries are divided by the square root of this
window: 1024  # tokens that a local (sliding-window) layer attends to, including the current one
global_every: 6  # every n-th layer is global and attends to the whole document
rope_local_base: 10_000
rope_global_base: 1_000_000
rope_global_divisor: 1  # RoPE positions are divided by this in global layers
scan: false  # true compiles one layer and loops over it; false unrolls the layers
