"""Views of a run's events: the terminal, W&B and HTML."""
