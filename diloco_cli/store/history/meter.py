"""For how long a run has held its machines, and what they have cost, over all of its launches."""

from dataclasses import dataclass, field
from typing import NamedTuple

from diloco_cli.spec.prices import Price
from diloco_cli.store.history.events import Event

_HOUR_SECONDS = 3600


class Reading(NamedTuple):
    hours: float
    cost: float | None  # None if nothing has had a price


@dataclass
class Meter:
    """Runs from each launch to its last event. A role is paid for until it leaves, also while it is down.

    The prices are in the events, so a resume on other machines does not change what the earlier ones have cost.
    """

    _leader_event: str  # the first event of a process that leads the run
    _startup_seconds: float
    _seconds: float = 0.0
    _cost: float | None = None
    _prices: dict[str, Price] = field(default_factory=dict)  # of the roles that are being paid for
    _counted_until: float | None = None  # None between launches
    _is_led: bool = False  # whether this launch has had a leader

    def reading(self, now: float) -> Reading:
        """Returns the totals at a time that is no earlier than the last event."""
        seconds = self._uncounted_seconds(now)
        cost = None if self._cost is None else self._cost + self._rent(seconds)
        return Reading((self._seconds + seconds) / _HOUR_SECONDS, cost)

    def add(self, event: Event, previous_time: float, time: float) -> None:
        """Takes an event that came at `time`. The one before it came at `previous_time`, and may have been left out."""
        kind = event["event"]
        self._count_until(previous_time)
        if kind == "launched":
            self._counted_until = time
            self._is_led = False
            self._prices = {}
        elif kind == self._leader_event or not self._is_led:
            self._bridge_silence(time)
        self._count_until(time)

        match event:
            case {"event": "launched", "prices": prices}:
                for role, price in prices.items():
                    self._pay_for(role, price)
            case {"event": "island_started", "island": island, "price": price} if price:
                self._pay_for(island, price)
            case {"event": "island_left", "island": island}:
                self._prices.pop(island, None)
            case {"event": "traffic", "island": island} if island in self._prices:
                self._charge(self._prices[island].of_traffic(event["bytes_up"], event["bytes_down"]))
            case {"event": "run_end"}:
                self._counted_until = None
        if kind == self._leader_event:
            self._is_led = True

    def _bridge_silence(self, until: float) -> None:
        """Counts a silence that no leader has seen through for at most one start-up.

        A new leader sets the run's time by its own clock, which may be hours ahead of the last one's.
        """
        if self._counted_until is not None:
            self._counted_until = max(self._counted_until, until - self._startup_seconds)

    def _count_until(self, time: float) -> None:
        seconds = self._uncounted_seconds(time)
        if seconds:
            self._counted_until = time
            self._seconds += seconds
            if self._prices:
                self._charge(self._rent(seconds))

    def _uncounted_seconds(self, now: float) -> float:
        return 0.0 if self._counted_until is None else max(0.0, now - self._counted_until)

    def _rent(self, seconds: float) -> float:
        return sum(price.per_hour for price in self._prices.values()) * seconds / _HOUR_SECONDS

    def _pay_for(self, role: str, price: list[float]) -> None:
        self._prices[role] = Price(*price)
        self._charge(0.0)

    def _charge(self, amount: float) -> None:
        self._cost = (self._cost or 0.0) + amount
