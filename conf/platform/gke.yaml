# Google Kubernetes Engine. Such a run can be planned, dry-run and rehearsed; this version cannot submit it.
name: gke
image: ???  # a container image with diloco in it
compile_cache: null  # compiled programs, shared by runs; null: off
