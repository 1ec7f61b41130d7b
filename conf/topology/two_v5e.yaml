# Two islands of four v5e chips, in one region.
defaults:
  - fleet
  - _self_

pools:
  small: {count: 2, accelerator: v5e-4, region: us-central1, link_gbps: 10, rtt_ms: 1}

syncer_cores: 8
