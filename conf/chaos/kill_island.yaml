# Kills one island with SIGKILL, a quarter of the way through the run.
defaults:
  - none
  - _self_

faults:
  - {kind: kill, target: island, at_share: 0.25}
