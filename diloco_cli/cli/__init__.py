"""The commands: the only code that knows Hydra or parses arguments."""

import time

started_at = (
    time.monotonic()
)  # before the slow imports, so that they count as start-up; in a fork, when it was asked for
