# Islands are preempted all the time, often with no notice, and capacity can be gone for a while.
defaults:
  - elastic
  - _self_

standby: 1
max_restarts: 1000
heartbeat_seconds: 10
outage_seconds: 3600
