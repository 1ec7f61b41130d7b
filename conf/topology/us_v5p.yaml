# Eight islands of 64 v5p chips, in three US regions and one in Europe.
defaults:
  - fleet
  - _self_

# Google offers v5p in few regions, and in us-south1 only by arrangement. Check where you have quota.
pools:
  west: {count: 1, accelerator: v5p-128, region: europe-west4, link_gbps: 2, rtt_ms: 100}
  south: {count: 2, accelerator: v5p-128, region: us-south1, link_gbps: 4, rtt_ms: 15}
  central: {count: 3, accelerator: v5p-128, region: us-central1, link_gbps: 5, rtt_ms: 1}
  east: {count: 2, accelerator: v5p-128, region: us-east5, link_gbps: 4, rtt_ms: 15}

syncer_region: us-central1
syncer_cores: 64
syncer_gbps: 32
