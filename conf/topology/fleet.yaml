# Pools of islands, each with its own hardware and place. The other fleets here start from this file.
name: fleet

# By name. Each pool has:
#   count         islands
#   accelerator   one slice: v4-N, v5e-N, v5p-N, v6e-N or tpu7x-N, as Google names them; h100-N or h200-N, a
#                 machine with N GPUs; or cpu-N, N fake devices
# and may have:
#   slices        per island (1); the data axis spans them
#   hosts         processes per slice, for cpu-N only (1)
#   region        pools in one region share its link
#   link_gbps     Gbit/s each way between that region and the syncer (no limit)
#   mesh          axes that differ from the run's, such as {tensor: 4}
#   batch_size    sequences per island per step (train.batch_size)
#   microbatches  (train.microbatches)
pools: ???  # by name; conf/topology/fleet.yaml lists a pool's keys

syncer_region: null  # traffic to any other region counts as cross-region; null: the first pool's
syncer_cores: null  # for the plan; null: this machine's
syncer_gbps: null  # Gbit/s each way at the syncer's network card, for the plan; null: no limit
