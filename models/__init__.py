"""Models in Flax NNX. They know nothing of DiLoCo, and import each other only relatively."""
