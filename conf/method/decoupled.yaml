# Decoupled DiLoCo: a round merges whoever has answered, and no step waits for it.
name: decoupled
period: 24  # H: steps between two merges of one fragment
fragments: 24  # P: parts that the parameters are cut into
overlap: 2  # tau: steps that a round may take
grace: 0.8  # gamma: share of a round's spare time spent waiting for more islands; 0 turns it off
merge: rda  # rda (average lengths and directions apart, per row) or mean
outer_lr: 0.9  # rate of the outer SGD step
outer_momentum: 0.5  # its Nesterov momentum; long runs want more, up to 0.9 at a rate of 0.7
