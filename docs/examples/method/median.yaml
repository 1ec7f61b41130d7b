# Decoupled DiLoCo, with a merge of your own.
defaults:
  - decoupled
  - _self_

merge:
  _target_: ideas.median
  _partial_: true  # it is the function itself, and is not called to make one
