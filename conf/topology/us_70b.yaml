# Four islands of 256 v5p chips in two US regions, and a syncer of eight shards.
defaults:
  - fleet
  - _self_

pools:
  central: {count: 2, accelerator: v5p-512, region: us-central1, link_gbps: 20, rtt_ms: 1}
  east: {count: 2, accelerator: v5p-512, region: us-east5, link_gbps: 20, rtt_ms: 15}

syncer_shards: 8
syncer_region: us-central1
syncer_cores: 32
syncer_memory_gib: 256
syncer_gbps: 16
