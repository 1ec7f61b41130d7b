"""What is known of the kernels without JAX: which one an island uses, and how it lays out its work."""
