# Equal islands on this machine's CPU, each its own process.
count: 4  # islands
devices: null  # per island; null: the count in XLA_FLAGS, or as many as the mesh needs
