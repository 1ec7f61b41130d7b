# Copy this file to ~/.config/diloco/site.yaml. It fills in the settings that a run on a cluster leaves unset.
runs: gs://my-bucket/runs  # run.dir becomes a new folder in here, named after run.name or the start time

data:  # used by experiments that do not name their own data
  name: tokens
  paths: gs://my-bucket/tokens/web  # written by `diloco data prepare`, with Gemma's tokenizer

gke:  # any keys of platform=gke
  image: us-docker.pkg.dev/my-project/images/diloco:0.1.0
  service_account: diloco
  compile_cache: gs://my-bucket/compiled
  clusters:
    europe-west4: {context: gke_my-project_europe-west4_west, namespace: training}
    us-south1: {context: gke_my-project_us-south1_south, namespace: training}
    us-central1: {context: gke_my-project_us-central1_central, namespace: training, reservation: my-v5p}
    us-east5: {context: gke_my-project_us-east5_east, namespace: training}
