# Pairs of devices share each layer's heads and MLP; the pairs split the rest.
# Sizes are in devices. One may be -1: it takes the devices that are left.
data: 1  # splits the batch
fsdp: -1  # splits the batch, the parameters and the optimizer state
tensor: 2  # splits heads, the MLP and the vocabulary
