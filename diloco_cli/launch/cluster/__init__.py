"""Runs that no `diloco train` process stays to look after: on GKE, on Slurm, or started by hand."""
