"""From config files and overrides to a RunSpec: all the code that knows Hydra."""
