# Streaming DiLoCo: a round waits for every island. Deterministic.
name: streaming
period: 24  # H: steps between two merges of one fragment
fragments: 24  # P: parts that the parameters are cut into
overlap: 2  # tau: an island applies an update exactly this many steps after contributing
grace: null  # rounds wait for everyone, so there is no grace window
merge: rda  # rda (average lengths and directions apart, per row) or mean
outer_lr: 0.9  # rate of the outer SGD step
outer_momentum: 0.5  # its Nesterov momentum; long runs want more, up to 0.9 at a rate of 0.7
