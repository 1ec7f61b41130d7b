"""Views of a run's events: the terminal and W&B."""
