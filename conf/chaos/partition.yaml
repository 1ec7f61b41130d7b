# One island's connections break for a while; later, one island's go silent.
defaults:
  - none
  - _self_

faults:
  - {kind: cut, target: island, at_share: 0.2}
  - {kind: mute, target: island, at_share: 0.6}
