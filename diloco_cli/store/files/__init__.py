"""Reading, writing and locking files, wherever they are. Nothing here knows what a run is."""
