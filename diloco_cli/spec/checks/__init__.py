"""Rules that span several keys. Each yields a message for every problem that it finds."""
