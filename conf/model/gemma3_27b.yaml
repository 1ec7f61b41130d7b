# Gemma 3 27B, text only: 27,009,002,240 parameters.
_target_: diloco_cli.models.gemma3.Gemma3Config
name: gemma3_27b
default_tokenizer: google/gemma-3-1b-pt  # what data.tokenizer=auto takes
vocab_size: 262_144
layers: 62
width: 5376
mlp_width: 21504
heads: 32  # number of query heads
kv_heads: 16  # number of key/value heads
head_size: 128
query_scalar: 168  # queries are divided by the square root of this
window: 1024  # tokens that a local (sliding-window) layer attends to, including the current one
global_every: 6  # every n-th layer is global and attends to the whole document
rope_local_base: 10_000
rope_global_base: 1_000_000
rope_global_divisor: 8  # RoPE positions are divided by this in global layers
scan: true  # true compiles one layer and loops over it; false unrolls the layers
