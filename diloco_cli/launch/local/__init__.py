"""`platform=local`: a supervisor keeps the run's processes alive on this machine."""
