# Injects a random fault (kill, preempt, freeze, slow, cut or mute) into an island or the syncer every 15 s on average.
defaults:
  - none
  - _self_

every_seconds: 15
