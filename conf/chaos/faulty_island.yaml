# Makes one island negate each step's change to its parameters, until it is replaced.
defaults:
  - none
  - _self_

faults:
  - {kind: negate, target: island, at_share: 0.25, seconds: 1_000_000}
