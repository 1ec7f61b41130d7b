# @package _global_
# For links whose upload is the bottleneck: sparse contributions, sent often. It rehearses 10 Mbit/s and 40 ms.
defaults:
  - override /compression: sparse

compression:
  error_feedback: 0  # what was not sent stays in the island's parameters instead, which gives a lower loss

method:
  period: 3
  overlap: 1

topology:
  link_mbps: 10
  link_rtt_ms: 40

train:
  min_step_seconds: 0.2  # a round has to fit into one step
