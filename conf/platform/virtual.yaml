# Runs the syncer and all islands in one process and on one device. Steps, links and faults take simulated time.
name: virtual
compile_cache: ${oc.env:XDG_CACHE_HOME,'~/.cache'}/diloco/jax
accelerator: cpu-1  # the one device that really computes, such as cpu-1 or h100-1; the topology only sets the times
slowdowns: []  # how many times longer each island's steps take, from island-0 on; 1 for those that are not listed
restart_seconds: 2  # virtual seconds until a lost island or syncer is back, unless simulate.restart_seconds is set
