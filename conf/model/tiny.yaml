# 0.1M parameters on bytes: trains in a minute on a laptop.
_target_: diloco_cli.models.gemma3.Gemma3Config  # the architecture's dataclass
name: tiny
vocab_size: 264  # rows of the embedding; at least the tokenizer's size
layers: 2  # of the transformer
width: 64  # of the residual stream
mlp_width: 192  # of a layer's MLP
heads: 2  # query heads
kv_heads: 2  # key/value heads
head_size: 32  # values in each head
query_scalar: 32  # queries are divided by its root
window: 64  # tokens that a local layer sees, the query's own included
global_every: 2  # every n-th layer sees the whole document
rope_local_base: 10_000  # base of RoPE's frequencies in local layers
rope_global_base: 1_000_000  # and in global ones
rope_global_divisor: 1  # divides positions in global layers
scan: false  # true compiles one layer and loops over it; false unrolls the layers
