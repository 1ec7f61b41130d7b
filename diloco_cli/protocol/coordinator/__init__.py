"""The syncer's side of the protocol."""
