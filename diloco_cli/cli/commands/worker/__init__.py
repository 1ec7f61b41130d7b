"""The commands that run one process of a run."""
