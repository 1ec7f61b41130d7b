# SIGKILL for one island, early in the run.
defaults:
  - none
  - _self_

faults:
  - {kind: kill, target: island, at_share: 0.25}
