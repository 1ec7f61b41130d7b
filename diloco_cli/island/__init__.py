"""The island process: a mesh, a train step and the exchange of fragments."""
