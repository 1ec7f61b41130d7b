"""Drives an island: it trains, and exchanges fragments with the syncer."""
