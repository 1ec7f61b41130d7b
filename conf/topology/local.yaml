# Identical islands on this machine's CPU.
name: local
count: 4  # number of islands
devices: null  # CPU devices per island; null: the count in XLA_FLAGS, or as many as the mesh needs
hosts: 1  # processes per island; they split its devices equally
