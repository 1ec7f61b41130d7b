# The original DiLoCo: all islands pause to merge the whole model. Runs are reproducible bit for bit.
defaults:
  - streaming
  - _self_

name: diloco
fragments: 1  # the whole model is merged at once
overlap: 0  # islands wait for the update
