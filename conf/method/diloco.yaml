# The original DiLoCo: all islands stop to merge the whole model. Deterministic.
name: diloco
period: 24  # H: steps between merges
fragments: 1  # the whole model at once
overlap: 0  # islands wait for the update
grace: null  # rounds wait for everyone, so there is no grace window
merge: rda  # rda (average lengths and directions apart, per row) or mean
outer_lr: 0.9  # rate of the outer SGD step
outer_momentum: 0.5  # its Nesterov momentum; long runs want more, up to 0.9 at a rate of 0.7
