# Muon on the layers' matrices, scaled to AdamW's step size, and AdamW on embeddings and norms.
name: muon
lr: auto  # peak learning rate; auto: by the model's width and the run's steps, and lower for a pretrained model
momentum: auto  # Muon's momentum; auto: 0.95, or less for a short run
b1: auto  # decay of AdamW's first moment; auto: 0.9
b2: auto  # decay of AdamW's second moment; auto: 0.95
eps: 1.0e-8  # added to the square root of Adam's second moment
weight_decay: auto  # weight decay, applied to matrices only; auto: by the auto rate, the steps and the tokens per parameter, or 0.1 if pretrained
clip_norm: 1.0  # gradients are clipped to this global norm; null turns clipping off
warmup_share: auto  # share of the budget over which the learning rate warms up; auto: 0.02, or 0.05 if pretrained
schedule: linear  # after the warm-up: linear or cosine decay; wsd: constant, and then a linear decay; or a plug-in
decay_share: 0.2  # with schedule=wsd: the last share of the budget, over which the learning rate decays
final_lr_share: 0.01  # the final learning rate, as a share of lr
state_dtype: float32  # float32 or bfloat16, which halves the memory of the optimizer's state
