# SIGKILL for the syncer, early in the run.
defaults:
  - none
  - _self_

faults:
  - {kind: kill, target: syncer, at_share: 0.25}
