# Decoupled DiLoCo: each round merges the islands that answer in time, and training never waits for a round.
name: decoupled
period: auto  # H: steps between two merges of the same fragment; auto: by the run's length, and what its links and syncer can hide
fragments: auto  # P: number of fragments that the parameters are split into; auto: one for each step of the period, up to 24, or more for a large model
overlap: auto  # tau: steps that a round may take while training continues; auto: as many as the links need
keep_progress: auto  # share of its progress during the overlap that an island keeps when the update arrives; auto: from 1 for a short period to 0.5
grace: 0.8  # share of the overlap's unused time for which a round waits for more islands; 0: it never waits; null only in the synchronous methods
merge: rda  # how contributions are averaged: rda (each row's length and direction separately), mean, or a plug-in
mean_for: []  # which of experts and routers take the plain mean under rda, as embeddings do
outer_lr: auto  # learning rate of the outer SGD optimizer; auto: from 1 with no momentum to 0.7
outer_momentum: auto  # Nesterov momentum of the outer optimizer; auto: from 0 to 0.9, by the period and the number of cycles
fused_merge: true  # false: the syncer merges in plain JAX, which is slower and rounds differently
