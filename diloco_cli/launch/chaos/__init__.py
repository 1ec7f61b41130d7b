"""Injects faults into a local run, from outside its processes."""
