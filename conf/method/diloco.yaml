# The original DiLoCo: all islands pause to merge the whole model. Runs are reproducible bit for bit.
name: diloco
period: 24  # H: steps between merges
fragments: 1  # the whole model is merged at once
overlap: 0  # islands wait for the update
grace: null  # rounds wait for every island, so there is no grace window
merge: rda  # how contributions are averaged: rda (each row's length and direction separately) or mean
outer_lr: 0.9  # learning rate of the outer SGD optimizer
outer_momentum: 0.5  # Nesterov momentum of the outer optimizer; raise it for long runs, up to 0.9 with outer_lr 0.7
fused_merge: true  # false: the syncer merges in plain JAX, which is slower and rounds differently
