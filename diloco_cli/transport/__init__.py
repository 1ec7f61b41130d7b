"""Messages between islands and the syncer, over gRPC."""
