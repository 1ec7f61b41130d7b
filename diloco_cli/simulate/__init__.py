"""`diloco simulate`: a run in virtual time, without a model."""
