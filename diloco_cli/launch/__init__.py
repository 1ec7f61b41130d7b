"""Starts a run's processes and sees that they end."""
