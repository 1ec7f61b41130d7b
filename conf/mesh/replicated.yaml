# Every device holds the whole model.
# Sizes are in devices. One may be -1: it takes the devices that are left.
data: -1  # splits the batch
fsdp: 1  # splits the batch, the parameters and the optimizer state
tensor: 1  # splits heads, the MLP and the vocabulary
