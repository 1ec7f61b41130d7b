"""A run's checkpoints: writing and verifying them, which are kept, and which one training starts from."""
