"""Conversations: from records, through a chat template, to packed sequences."""
