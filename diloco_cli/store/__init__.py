"""The run directory: spec, events, checkpoints and summary."""
