"""Text, tokens and their order."""
