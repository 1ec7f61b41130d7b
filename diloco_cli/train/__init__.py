"""Training a model on a mesh of devices. Nothing here knows of DiLoCo."""
