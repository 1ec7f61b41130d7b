# Streaming DiLoCo: each round merges one fragment and waits for every island. Runs are reproducible bit for bit.
name: streaming
period: 24  # H: steps between two merges of the same fragment
fragments: 24  # P: number of fragments that the parameters are split into
overlap: 2  # tau: an island applies an update exactly this many steps after contributing
grace: null  # rounds wait for every island, so there is no grace window
merge: rda  # how contributions are averaged: rda (each row's length and direction separately) or mean
outer_lr: 0.9  # learning rate of the outer SGD optimizer
outer_momentum: 0.5  # Nesterov momentum of the outer optimizer; raise it for long runs, up to 0.9 with outer_lr 0.7
fused_merge: true  # false: the syncer merges in plain JAX, which is slower and rounds differently
