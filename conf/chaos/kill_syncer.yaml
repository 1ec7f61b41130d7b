# Kills the syncer with SIGKILL, a quarter of the way through the run.
defaults:
  - none
  - _self_

faults:
  - {kind: kill, target: syncer, at_share: 0.25}
