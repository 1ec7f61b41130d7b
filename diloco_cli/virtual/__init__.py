"""`platform=virtual`: the simulator decides what happens when, and the real programs train, all in one process."""
