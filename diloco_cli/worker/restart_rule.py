"""The one rule for whether a process that has exited is started again, and how soon."""

from dataclasses import dataclass

MAX_BACKOFF_SECONDS = 60
_LEAST_DOUBLED_SECONDS = 0.2  # so that a backoff of zero grows too, and a crash loop never spins


@dataclass
class RestartRule:
    max_restarts: int | None  # None allows any number
    backoff_seconds: float
    max_backoff_seconds: float = MAX_BACKOFF_SECONDS
    restarts: int = 0
    _last_delay: float | None = None

    def delay_after_exit(self, was_preempted: bool, was_working: bool) -> float | None:
        """Returns the seconds to wait before a restart, or None if the restarts are used up.

        A preemption uses up no restart. The wait doubles for as long as the process exits without getting to work.
        """
        if not was_preempted:
            if self.max_restarts is not None and self.restarts >= self.max_restarts:
                return None
            self.restarts += 1
        if was_working or self._last_delay is None:
            delay = self.backoff_seconds
        else:
            delay = 2 * max(self._last_delay, _LEAST_DOUBLED_SECONDS)
        self._last_delay = min(delay, self.max_backoff_seconds)
        return self._last_delay
