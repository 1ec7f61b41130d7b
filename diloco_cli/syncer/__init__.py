"""The syncer process: the global model, behind the protocol."""
