"""What a run will need and cost: estimates, and compiles for hardware that is not here."""
