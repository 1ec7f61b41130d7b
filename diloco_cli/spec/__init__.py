"""The typed, frozen description of a run."""
