"""Models in Flax NNX. Of diloco they know only `spec.architecture`, and they import each other relatively."""
