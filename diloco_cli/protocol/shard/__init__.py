"""A shard's side of the protocol. Shards hold the global model and handle every payload; the coordinator sees none."""
