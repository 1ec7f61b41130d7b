# Equal islands on this machine's CPU.
name: local
count: 4  # islands
devices: null  # per island; null: the count in XLA_FLAGS, or as many as the mesh needs
hosts: 1  # processes per island, which share its devices equally
