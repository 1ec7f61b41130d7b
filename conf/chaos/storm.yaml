# A fault every 15 s on average: kills, preemptions, freezes, slows, cuts and mutes, to islands and the syncer.
defaults:
  - none
  - _self_

every_seconds: 15
