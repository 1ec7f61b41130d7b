# Makes one island compute three times slower until it is replaced.
defaults:
  - none
  - _self_

faults:
  - {kind: slow_compute, target: island, at_share: 0.25, seconds: 1_000_000}
