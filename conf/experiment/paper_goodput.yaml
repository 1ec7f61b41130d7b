# @package _global_
# For `diloco simulate`: the assumptions behind Table 1 of the Decoupled DiLoCo paper (arXiv 2604.21428).
method:  # the paper's values
  period: 24
  fragments: 24

simulate:
  chips: 1_200_000
  islands: 8
  hours: 720
  chip_mtbf_days: 365
  recovery: pause
  # The paper does not give the remaining values. These two are fitted to its two single-island rows:
  restart_seconds: 78
  reconfigure_seconds: 10.5
  # These are chosen, not fitted:
  slice_chips: 64
  repair_seconds: 3600
  step_seconds: 1
