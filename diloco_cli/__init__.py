"""Decoupled DiLoCo: train language models across unreliable, distant, mismatched accelerators."""
