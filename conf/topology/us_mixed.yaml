# Four islands of 64 v5p chips and four of 32 v6e chips (about the same peak FLOP/s each), in four regions.
defaults:
  - fleet
  - _self_

pools:
  west: {count: 1, accelerator: v5p-128, region: europe-west4, link_gbps: 2, rtt_ms: 100}
  south: {count: 2, accelerator: v6e-32, region: us-south1, link_gbps: 4, rtt_ms: 15, microbatches: 4}
  central: {count: 3, accelerator: v5p-128, region: us-central1, link_gbps: 5, rtt_ms: 1}
  east: {count: 2, accelerator: v6e-32, region: us-east5, link_gbps: 4, rtt_ms: 15, microbatches: 4}

syncer_region: us-central1
syncer_cores: 64
syncer_gbps: 32
