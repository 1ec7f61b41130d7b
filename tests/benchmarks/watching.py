"""The time and memory of a command."""

import contextlib
import threading
import time
from collections import Counter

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
