"""Reads the documents in a file of any format. `formats.pieces` chooses the reader."""
