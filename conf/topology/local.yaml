# Identical islands on this machine's CPU.
name: local
count: 4  # number of islands
devices: null  # CPU devices per island; null: the count in XLA_FLAGS, or as many as the mesh needs
hosts: 1  # processes per island; they split its devices equally
syncer_shards: 1  # processes that share the syncer's memory, merging and traffic; above 1, a coordinator is added
link_rtt_ms: null  # milliseconds added to each round trip between an island and the syncer, with platform=local
link_mbps: null  # Mbit/s each way to which each island's link is limited, with platform=local; null: no limit
syncer_mbps: null  # Mbit/s each way to which the link of the syncer, or of each shard, is limited, with platform=local
