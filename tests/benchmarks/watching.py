"""The time and memory of a command."""

import contextlib
import re
import threading
import time
from collections import Counter
from pathlib import Path

import psutil


class Watch(contextlib.AbstractContextManager):
    """Samples the resident memory of a background command's processes."""

    def __init__(self, run):
        self._run, self._began, self._done = run, time.monotonic(), threading.Event()
        self.peak, self.peaks = 0, Counter()  # of all together, and of each by its process id
        self._thread = threading.Thread(target=self._sample)
        self._thread.start()

    def _sample(self):
        while not self._done.wait(0.05):
            with contextlib.suppress(psutil.Error):
                root = psutil.Process(self._run.process.pid)
                now = Counter({each.pid: each.memory_info().rss for each in [root, *root.children(recursive=True)]})
                self.peak, self.peaks = max(self.peak, now.total()), self.peaks | now

    def __exit__(self, *_):
        self.seconds = time.monotonic() - self._began
        self._done.set()
        self._thread.join()


@contextlib.contextmanager
def high_water_mark(pid):
    """Gives a function for the most resident bytes that a process has had, even once it is gone."""
    marks, done = [0], threading.Event()

    def follow():
        with contextlib.suppress(OSError, TypeError):
            while not done.wait(0.1):
                marks.append(1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]))

    threading.Thread(target=follow).start()
    try:
        yield lambda: max(marks)
    finally:
        done.set()
