"""Using a trained model: its loss, its answers, and its scores on benchmarks."""
