# Two identical islands on this machine's CPU.
defaults:
  - local
  - _self_

count: 2
