# Two islands on this machine's GPUs. If there is only one, they share it.
defaults:
  - fleet
  - _self_

pools:
  gpu: {count: 2, accelerator: h100-1}
