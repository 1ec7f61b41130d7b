"""From a valid spec to a run directory: everything that can go wrong before a process starts."""
