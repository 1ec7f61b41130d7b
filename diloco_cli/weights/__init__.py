"""Whole models, in and out: from runs and Hugging Face checkpoints, into runs and exports."""
