# Shards the parameters and optimizer state over all of an island's devices.
# Each size is a number of devices. One of them may be -1, which means all remaining devices.
data: 1  # devices along the data axis, which splits the batch
expert: 1  # devices along the expert axis, which splits the batch and the experts
fsdp: -1  # devices along the FSDP axis, which splits the batch, the parameters and the optimizer state
context: 1  # devices along the context axis, which splits each sequence, the parameters and the optimizer state
tensor: 1  # devices along the tensor axis, which splits the attention heads, the MLP and the vocabulary
