# Runs the syncer and the islands as child processes of `diloco train`, connected over loopback.
name: local
compile_cache: ${oc.env:XDG_CACHE_HOME,'~/.cache'}/diloco/jax  # the compile cache, shared by runs; null: off
