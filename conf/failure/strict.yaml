# Saves and stops the run at the first fault.
defaults:
  - elastic
  - _self_

on_fault: stop
syncer: stop
max_restarts: 0
max_rollbacks: 0
