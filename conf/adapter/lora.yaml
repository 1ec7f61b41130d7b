# LoRA: freeze the weights of init.source, and train a change of low rank to each projection.
name: lora
rank: 8  # the rank of each change
alpha: 16  # each change is multiplied by alpha / rank
targets: all  # the projections to change: all, or some of query, key, value, output, gate, up and down
base_dtype: float32  # of the frozen weights: float32, bfloat16, or int8 or nf4, which quantize the projections
