# Four islands, each two slices of 64 v5p chips, in two US regions.
defaults:
  - fleet
  - _self_

pools:
  central: {count: 2, accelerator: v5p-128, slices: 2, region: us-central1, link_gbps: 5, rtt_ms: 1}
  east: {count: 2, accelerator: v5p-128, slices: 2, region: us-east5, link_gbps: 5, rtt_ms: 15}

syncer_region: us-central1
syncer_cores: 64
syncer_gbps: 32
