"""Drives the syncer: it holds the global model, and merges contributions into it."""
