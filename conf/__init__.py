"""The Hydra configs: the one place where defaults live."""
