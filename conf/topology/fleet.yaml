# Pools of islands, each with its own hardware and location. The other fleets in this group extend this file.
name: fleet

# `pools` maps a name to a pool. Each pool needs:
#   count         the number of islands
#   accelerator   one slice: v4-N, v5e-N, v5p-N, v6e-N or tpu7x-N, as Google names them; h100-N or h200-N, a
#                 machine with N GPUs; or cpu-N, N fake devices
# and may have (defaults in brackets):
#   slices        slices per island (1); the data axis spans them
#   hosts         processes per slice: any number for cpu-N (1); 2 for a v5e-8 or v6e-8 that is two VMs (1)
#   region        where the pool is; pools in one region share its link
#   link_gbps     Gbit/s each way between that region and the syncer (no limit)
#   rtt_ms        milliseconds of a round trip between that region and the syncer; the longest in a region counts (0)
#   mesh          the mesh axes that differ from the run's, such as {tensor: 4}
#   batch_size    sequences per island per step (train.batch_size)
#   microbatches  parts that each batch is split into (train.microbatches)
pools: ???  # maps a name to each pool; conf/topology/fleet.yaml lists the keys of a pool

syncer_region: null  # the syncer's region; traffic to any other counts as cross-region; null: the first pool's region
syncer_cores: null  # the syncer's CPU cores, for the plan and cluster jobs; null: the plan assumes this machine's
syncer_gbps: null  # bandwidth of the syncer's network card in Gbit/s each way, for the plan; null: no limit

link_rtt_ms: null  # milliseconds added to each round trip between an island and the syncer, with platform=local
link_mbps: null  # Mbit/s each way to which each island's link is limited, with platform=local; null: no limit
