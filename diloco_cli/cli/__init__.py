"""The commands: the only code that knows Hydra or parses arguments."""

import time

# This is read before the slow imports, so that they count as start-up. A forked process replaces it with the time at
# which the fork was asked for.
started_at = time.monotonic()
