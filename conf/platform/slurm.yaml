# @package _global_
# Slurm: a job for each island, and one for the syncer. Every node needs access to run.dir and the prepared data.
platform:
  name: slurm
  partition: null  # the partition to submit to; null: the cluster's default
  syncer_partition: null  # the syncer's partition, ideally one without preemption; null: platform.partition
  account: null  # the account to charge; null: your default
  time: null  # time limit per job, such as '24:00:00'; jobs requeue a minute before it; null: the partition's limit
  cpus: auto  # CPU cores for each GPU of an island, or for each host if it has no GPUs; auto: 4 per GPU, or 1 per host
  memory_gb: null  # memory for each node of an island; null: the cluster's default
  options: []  # extra sbatch options for the islands, such as --constraint=h100
  setup: []  # shell commands that run at the start of each job, such as `module load cuda`
  python: null  # the Python on the nodes, with diloco installed; null: the one that runs this command
  compile_cache: ${oc.env:XDG_CACHE_HOME,'~/.cache'}/diloco/jax  # the compile cache, shared by runs; null: off
  submit: true  # false: write the manifests without submitting them
  confirm: true  # ask before submitting; set it to false in scripts
  queue_seconds: 86400  # how long the syncer waits for an island to be scheduled, on top of the `failure` timeouts
  env: {}  # extra environment variables for every process; their values are kept with the run's secrets
network:
  host: 0.0.0.0
