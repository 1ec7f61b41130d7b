# Child processes of `diloco train`, talking over loopback.
name: local
compile_cache: ${oc.env:XDG_CACHE_HOME,'~/.cache'}/diloco/jax  # compiled programs, shared by runs; null: off
