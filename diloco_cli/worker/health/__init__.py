"""Measures the machine that a process runs on."""
