# @package _global_
# For `diloco simulate`: the assumptions behind Table 1 of the Decoupled DiLoCo paper (arXiv 2604.21428).
simulate:
  chips: 1_200_000
  islands: 8
  hours: 720
  chip_mtbf_days: 365
  recovery: pause
  # The paper gives none of the rest. These two are fitted on its two rows for one island:
  restart_seconds: 78
  reconfigure_seconds: 10.5
  # And these are chosen:
  slice_chips: 64
  repair_seconds: 3600
  step_seconds: 1
