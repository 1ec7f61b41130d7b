"""An island's side of the protocol."""
