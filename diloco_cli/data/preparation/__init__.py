"""Turns a source into tokens in the cache, and tells the user what to know before a run is spent on them."""
