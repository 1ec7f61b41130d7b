# One island becomes three times slower, for good.
defaults:
  - none
  - _self_

faults:
  - {kind: slow, target: island, at_share: 0.25, seconds: 1_000_000}
