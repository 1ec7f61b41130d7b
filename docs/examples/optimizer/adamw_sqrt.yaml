# AdamW, with a schedule of your own.
defaults:
  - adamw
  - _self_

schedule:
  _target_: ideas.SquareRootDecay
  warmup: 0.03
