"""Time, for processes whose wall clocks may disagree by hours, and may be stepped at any moment.

Whether a peer has fallen silent is judged by a `Watch`, on the observer's monotonic clock alone.

Events are stamped with the *run's time*, so that those of all processes can be put in order. It runs at the rate of
the monotonic clock, and never goes back. The process that leads the run takes it from its wall clock once, and the
others follow what they see of it. Where the wall clocks are right, it is the wall clock's time.
"""

import math
import time

_AGREEMENT_SECONDS = 2  # a wall clock that is at most this far ahead of a time just seen is taken to be right

offset = time.time() - time.monotonic()  # a process that starts others on its machine hands this down


def now() -> float:
    """Returns the run's time, in seconds since 1970."""
    return time.monotonic() + offset


def start_from(seen: float) -> None:
    """Sets the run's time to `seen`, which it is known to have reached, or to the wall clock's if the two agree.

    Call it before the process records anything.
    """
    global offset
    wall = time.time()
    is_wall_right = seen <= wall <= seen + _AGREEMENT_SECONDS
    offset = (wall if is_wall_right else seen) - time.monotonic()


def catch_up(seen: float) -> None:
    """Moves the run's time forward, if another process has shown a later one."""
    if seen > now():
        start_from(seen)


class Watch:
    """Follows a value that a peer keeps changing for as long as it lives.

    It judges only by the looks that it has been given, so a pause of the observer never counts as the peer's silence.
    """

    def __init__(self) -> None:
        self._value: object = None
        self._first_seen = math.inf
        self._last_asked = -math.inf
        self._changed_after = -math.inf

    def see(self, value: object, asked: float) -> None:
        """Notes the value that a look has found, where the look began at the monotonic time `asked`.

        From a bucket, the answer can come much later than that.
        """
        if value != self._value:
            self._first_seen = time.monotonic()
            self._changed_after = self._last_asked
            self._value = value
        self._last_asked = asked

    @property
    def silence(self) -> float:
        """The seconds for which the value is known to have stayed the same."""
        return max(0.0, self._last_asked - self._first_seen)

    def has_changed_within(self, seconds: float) -> bool:
        """Returns whether the value is known to have changed in the `seconds` before the last look."""
        return self._last_asked - self._changed_after < seconds
