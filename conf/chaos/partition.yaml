# Breaks one island's connections for a while, and later silences one island's connections.
defaults:
  - none
  - _self_

faults:
  - {kind: cut, target: island, at_share: 0.2}
  - {kind: mute, target: island, at_share: 0.6}
