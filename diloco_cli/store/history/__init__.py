"""What has happened in a run: its events, its tape, and all that follows from them."""
