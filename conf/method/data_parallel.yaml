# The conventional baseline: all islands form one JAX runtime, which averages gradients at every step and restarts
# from its checkpoint after any fault. There is no syncer, so the other keys of `method` have no effect.
defaults:
  - diloco
  - _self_

name: data_parallel
