# Pools of islands, each with its own hardware and location. The other fleets in this group extend this file.
name: fleet

# `pools` maps a name to a pool. Each pool needs:
#   count           the number of islands; with a list of hosts, one for each
#   accelerator     KIND-N. A TPU slice, as Google names it: v4, v5e, v5p, v6e or tpu7x. A machine with N GPUs: a10,
#                   a100, a100-40gb, l4, l40s, h100, h200, b200, rtx4090 or rtx5090. N fake devices: cpu
# and may have (defaults in brackets):
#   gpu             describes any other GPU: {memory_gib: 48, teraflops: 155, compute_capability: 8.6}
#   slices          slices per island (1); the data axis spans them
#   hosts           with platform=ssh, a list of machines, one for each island. Otherwise the processes per slice: any
#                   number for cpu-N (1); 2 for a v5e-8 or v6e-8 that is two VMs (1)
#   region          where the pool is; pools in one region share its link
#   link_gbps       Gbit/s each way between that region and the syncer (no limit)
#   rtt_ms          milliseconds of a round trip between that region and the syncer; the longest in a region counts (0)
#   mesh            the mesh axes that differ from the run's, such as {tensor: 4}
#   batch_size      sequences per island per step (train.batch_size)
#   microbatches    parts that each batch is split into (train.microbatches)
#   compute_dtype, remat, max_logits, offload_anchors  the pool's own values of these keys of `train`
#   price_per_hour  what you pay for one island, in any currency (no price)
#   egress_price_per_gb  what you pay for a GB that leaves the pool's region (no price)
pools: ???  # maps a name to each pool; conf/topology/fleet.yaml lists the keys of a pool

syncer_shards: 1  # processes that share the syncer's memory, merging and traffic; above 1, a coordinator is added
syncer_region: null  # the syncer's region; traffic to any other counts as cross-region; null: the first pool's region
syncer_cores: null  # CPU cores of the syncer or each shard, for the plan and cluster jobs; null: the plan assumes this machine's
syncer_memory_gib: null  # memory of the machine of the syncer or each shard, for the plan's advice; null: no limit
syncer_gbps: null  # Gbit/s each way of the network card of the syncer or each shard, for the plan; null: no limit
syncer_price_per_hour: null  # what you pay for the machine of the syncer or each shard; null: no price
syncer_egress_price_per_gb: null  # what you pay for a GB that leaves the syncer's region; null: no price

link_rtt_ms: null  # milliseconds added to each round trip between an island and the syncer, with platform=local
link_mbps: null  # Mbit/s each way to which each island's link is limited, with platform=local; null: no limit
syncer_mbps: null  # Mbit/s each way to which the link of the syncer, or of each shard, is limited, with platform=local
