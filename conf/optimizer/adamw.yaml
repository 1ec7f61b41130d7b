# AdamW on every parameter.
name: adamw
lr: 0.012  # peak learning rate; this value suits the tiny model, and larger models need a lower one
b1: 0.55  # decay of Adam's first moment; lower than usual, because each update from the syncer makes it stale
b2: 0.99  # decay of Adam's second moment
eps: 1.0e-8  # added to the square root of Adam's second moment
weight_decay: 0.1  # weight decay, applied to matrices only
clip_norm: 1.0  # gradients are clipped to this global norm; null turns clipping off
warmup_share: 0.2  # share of the budget over which the learning rate warms up; long runs need much less
schedule: linear  # after the warm-up: linear or cosine decay; wsd: constant, and then a linear decay; or a plug-in
decay_share: 0.2  # with schedule=wsd: the last share of the budget, over which the learning rate decays
final_lr_share: 0.01  # the final learning rate, as a share of lr
state_dtype: float32  # float32 or bfloat16, which halves the memory of the optimizer's state
