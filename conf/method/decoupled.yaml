# Decoupled DiLoCo: each round merges the islands that answer in time, and training never waits for a round.
name: decoupled
period: 24  # H: steps between two merges of the same fragment
fragments: 24  # P: number of fragments that the parameters are split into
overlap: auto  # tau: steps that a round may take while training continues; auto: as many as the links need
keep_progress: 0.5  # share of its progress during the overlap that an island keeps when the update arrives
grace: 0.8  # share of the overlap's unused time for which a round waits for more islands; 0: it never waits; null only in the synchronous methods
merge: rda  # how contributions are averaged: rda (each row's length and direction separately), mean, or a plug-in
mean_for: []  # which of experts and routers take the plain mean under rda, as embeddings do
outer_lr: 0.9  # learning rate of the outer SGD optimizer
outer_momentum: 0.6  # Nesterov momentum of the outer optimizer; raise it for long runs, up to 0.9 with outer_lr 0.7
fused_merge: true  # false: the syncer merges in plain JAX, which is slower and rounds differently
