"""From a file of any format to its documents. `formats.pieces` chooses the reader."""
