"""The run's data, which is also its budget: what has become of each sequence, and who trains on it next."""
