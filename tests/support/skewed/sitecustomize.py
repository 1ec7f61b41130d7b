"""With this folder on PYTHONPATH, diloco sees a wall clock that is off by the seconds in the file DILOCO_TEST_SKEW.

Libraries keep the real clock, since gRPC compares Python's with the one that its C code reads.
"""

import os
import sys
import time
from pathlib import Path

_real_time = time.time


def _skewed():
    is_ours = sys._getframe(2).f_globals.get("__name__", "").startswith("diloco_cli")
    return _real_time() + (float(Path(os.environ["DILOCO_TEST_SKEW"]).read_text()) if is_ours else 0)


time.time = lambda: _skewed()
time.time_ns = lambda: int(_skewed() * 1e9)
