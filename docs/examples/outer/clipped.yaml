# An outer optimizer of your own.
_target_: ideas.clipped_nesterov
rate: 0.9
momentum: 0.5
clip_norm: 5.0
