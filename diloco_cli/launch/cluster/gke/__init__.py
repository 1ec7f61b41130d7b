"""`platform=gke`, by way of kubectl."""
