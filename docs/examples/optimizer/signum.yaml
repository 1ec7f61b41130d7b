# An inner optimizer of your own. Keys that are left out, such as warmup_share, are as in optimizer=adamw.
_target_: ideas.signum
momentum: 0.8
lr: 0.003
