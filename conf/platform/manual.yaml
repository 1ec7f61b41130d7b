# @package _global_
# By hand: `diloco train` prepares the run and prints the commands for you to start on your own machines.
platform:
  name: manual
  queue_seconds: 86400  # how long the syncer waits for you to start an island, on top of the `failure` timeouts
  compile_cache: ~/.cache/diloco/jax  # where compiled programs are cached on each machine; null: no cache
network:
  host: 0.0.0.0
  port: 7447
