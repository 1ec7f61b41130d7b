# @package _global_
# A sweep of the four methods at equal tokens, in virtual time, on links of 20 Mbit/s and 50 ms.
defaults:
  - override /platform: virtual

topology:
  link_mbps: 20
  link_rtt_ms: 50

train:
  min_step_seconds: 0.1

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: decoupled,streaming,diloco,data_parallel
