# Three unlike machines from three providers. The prices and links are examples: put in your own.
defaults:
  - fleet
  - _self_

pools:
  big:
    hosts: []  # such as [ubuntu@203.0.113.7]
    accelerator: h100-1
    region: provider-a
    link_gbps: 5
    rtt_ms: 20
    batch_size: 60
    microbatches: 10
    price_per_hour: 2.5
    egress_price_per_gb: 0
  middle:
    hosts: []
    accelerator: a100-1
    region: provider-b
    link_gbps: 1
    rtt_ms: 40
    batch_size: 18
    microbatches: 3
    price_per_hour: 1.4
    egress_price_per_gb: 0.01
  small:
    hosts: []
    accelerator: rtx4090-1
    region: provider-c
    link_gbps: 0.5
    rtt_ms: 80
    batch_size: 10
    microbatches: 10
    price_per_hour: 0.4
    egress_price_per_gb: 0.01

syncer_region: provider-a
syncer_cores: 16
syncer_price_per_hour: 0  # it shares the H100's machine
syncer_egress_price_per_gb: 0
