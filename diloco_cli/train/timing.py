"""Where a host's time in a step goes. Everything is read on the host, so no device waits for it."""

import os
import socket
import threading
import time
from typing import NamedTuple

import jax
import psutil

_TICK_SECONDS = 0.01
_LATE_SECONDS = 0.006  # a shorter delay may just be the turn that Python gives a busy thread


class HostTiming(NamedTuple):
    data_seconds: float = 0.0
    compute_seconds: float = 0.0
    stalled_seconds: float = 0.0
    memory_bytes: int = 0


def host_name() -> str:
    """Returns this host's name, as its scheduler knows it."""
    return os.environ.get("DILOCO_NODE") or os.environ.get("SLURMD_NODENAME") or socket.gethostname()


class HostMonitor:
    """Measures the time in which the machine held this process back.

    A thread asks to be woken often, and adds up how late it was woken.
    """

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._devices = jax.local_devices()
        self._stalled = 0.0
        self._woke = time.monotonic()
        self._reported = 0.0
        threading.Thread(target=self._tick, name="stalls", daemon=True).start()

    def timing(self, data_seconds: float, compute_seconds: float) -> HostTiming:
        """Completes a step's timing with the stalls since the last call, and with the memory in use.

        The memory is that of the fullest device or, on a CPU, of the process.
        """
        total = self._stalled + self._lateness()
        stalled = max(0.0, total - self._reported)
        self._reported = max(total, self._reported)
        all_stats = (device.memory_stats() for device in self._devices)
        in_use = (stats["bytes_in_use"] for stats in all_stats if stats)
        memory_bytes = max(in_use, default=0) or self._process.memory_info().rss
        return HostTiming(data_seconds, compute_seconds, stalled, memory_bytes)

    def _lateness(self) -> float:
        """Returns the seconds by which the thread's present sleep is overdue."""
        late = time.monotonic() - self._woke - _TICK_SECONDS
        return late if late > _LATE_SECONDS else 0.0

    def _tick(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            self._stalled += self._lateness()
            self._woke = time.monotonic()
