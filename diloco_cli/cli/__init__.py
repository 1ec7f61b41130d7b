"""The commands: the only code that knows Hydra or parses arguments."""

import time

born = time.monotonic()  # before the slow imports, so that they count as start-up; in a fork, when it was asked for
