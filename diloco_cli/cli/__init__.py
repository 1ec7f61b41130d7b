"""The commands: the only code that knows Hydra or parses arguments."""

import time

# Before the slow imports, so that they count as start-up. In a fork, when it was asked for.
started_at = time.monotonic()
