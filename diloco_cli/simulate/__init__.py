"""Runs in virtual time, and runs repeated from their tapes."""
