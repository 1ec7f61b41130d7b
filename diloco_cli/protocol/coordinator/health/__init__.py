"""Whether training is sound: each island's computation, and the global model as a whole."""
