# A fault every 15 s on average: every kind, to islands and the syncer.
defaults:
  - none
  - _self_

every_seconds: 15
