# Streaming DiLoCo: each round merges one fragment and waits for every island. Runs are reproducible bit for bit.
defaults:
  - decoupled
  - _self_

name: streaming
period: 24  # H: as in the paper; auto is allowed
fragments: 24  # P: as in the paper
overlap: 2  # tau: an island applies an update exactly this many steps after contributing
keep_progress: 0  # an update overwrites the steps of the overlap
grace: null  # rounds wait for every island, so there is no grace window
