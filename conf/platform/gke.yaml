# @package _global_
# Google Kubernetes Engine: a JobSet for each island, and one for the syncer.
platform:
  name: gke
  image: ???  # a container image with diloco installed; `just image` builds one
  # Maps a pool's region to a cluster; the entry `default` is used for any other region. Each entry needs:
  #   context           (the kubectl context),
  # and may have:
  #   namespace         (`default` if unset),
  #   reservation       (the reservation of the accelerators),
  #   placement_policy  (needed for multi-host tpu7x slices).
  clusters: {}
  spot: false  # true: run the islands on spot nodes; the syncer never runs on one
  queue: null  # the Kueue LocalQueue that the islands are submitted to
  service_account: null  # the pods' service account, which needs access to the bucket
  host_network: null  # put TPU pods on the host network, with the node's access; null: only if no service_account
  volume_claim: null  # the PersistentVolumeClaim of a shared volume to use instead of a bucket
  volume_path: null  # where that volume is mounted, both in the pods and on this machine
  syncer_ip: null  # a reserved internal address for the syncer's load balancer; null: assigned automatically
  syncer_wait_seconds: 1200  # how long a launch waits for the syncer to start before it creates islands; 0: no wait
  compile_cache: compiled  # where compiled programs are cached; a relative path is inside run.dir; null: no cache
  submit: true  # false: write the manifests without submitting them
  confirm: true  # ask before submitting; set it to false in scripts
  queue_seconds: 86400  # how long the syncer waits for an island to be scheduled, on top of the `failure` timeouts
  env: {}  # extra environment variables for every process; their values are kept with the run's secrets
network:
  host: 0.0.0.0
  port: 7447
