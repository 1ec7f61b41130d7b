"""The parts of a forward pass that each kind of device computes in its own way."""
