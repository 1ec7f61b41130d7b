# For spot capacity, where islands are preempted often, without notice, and may not come back for a while.
defaults:
  - elastic
  - _self_

standby: 1
max_restarts: 1000
heartbeat_seconds: 10
outage_seconds: 3600
