# @package _global_
# Two islands of four devices, with FSDP and tensor parallelism inside each.
defaults:
  - override /mesh: fsdp_tp

topology:
  count: 2
  devices: 4

train:
  tokens: 600_000
