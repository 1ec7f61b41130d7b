# @package _global_
# Over SSH: installs diloco on the machines in each pool's `hosts`, and keeps an island running on each.
platform:
  name: ssh
  syncer_host: null  # the machine that runs the syncer; null: the one in an ssh:// run.dir, or else this one
  public_port: null  # the outer port that leads to network.port, if that is mapped; null: ask RunPod or Vast, or else the same
  must_keep_run: true  # refuse a new run.dir that its host wipes when it is stopped
  follow: true  # show the run until it ends; false: return once it has started
  python: null  # the Python on the hosts, as a version or a path; null: the same minor version as here
  packages: []  # more to install on every host, such as the libraries that your plug-ins need
  compile_cache: ~/.cache/diloco/jax  # where compiled programs are cached on each machine; null: no cache
  submit: true  # false: write the commands to RUN/manifests/ without running them
  confirm: false  # true: ask before starting
  queue_seconds: 86400  # for how long a host that cannot be reached is tried again, and the syncer waits for islands
  env: {}  # extra environment variables for every process and for the install; kept with the run's secrets
network:
  host: 0.0.0.0
  port: 7447
