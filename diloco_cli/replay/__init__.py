"""`diloco replay`: repeats a run from its tape."""
