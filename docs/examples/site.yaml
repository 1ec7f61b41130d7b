# Copy this to ~/.config/diloco/site.yaml. It fills in what a run on a cluster leaves unset.
runs: gs://my-bucket/runs  # run.dir is a new folder in here, named by run.name or the time

data:  # for an experiment that names none
  name: tokens
  paths: gs://my-bucket/tokens/web  # from `diloco data prepare`, with Gemma's tokenizer

gke:  # keys of platform=gke
  image: us-docker.pkg.dev/my-project/images/diloco:0.1.0
  service_account: diloco
  compile_cache: gs://my-bucket/compiled
  clusters:
    us-west1: {context: gke_my-project_us-west1_west, namespace: training}
    us-south1: {context: gke_my-project_us-south1_south, namespace: training}
    us-central1: {context: gke_my-project_us-central1_central, namespace: training, reservation: my-v5p}
    us-east5: {context: gke_my-project_us-east5_east, namespace: training}
