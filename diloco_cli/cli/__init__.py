"""The commands: the only code that knows Hydra or parses arguments."""

import time

BORN = time.monotonic()  # before the slow imports, so that they count as start-up
