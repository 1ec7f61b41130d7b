"""The maths of DiLoCo, in plain JAX."""
