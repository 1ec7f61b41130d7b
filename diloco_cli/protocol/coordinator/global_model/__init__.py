"""The global model, as the coordinator knows it: by the revision of each fragment. The shards hold its values."""
