"""A run's faults and recoveries, as rows of a table and as alerts."""

from collections.abc import Iterator
from typing import NamedTuple

from diloco_cli import wording
from diloco_cli.report import sentences
from diloco_cli.spec.topology import SYNCER
from diloco_cli.store.history.caps import is_cap
from diloco_cli.store.history.events import Event
from diloco_cli.store.history.progress import Progress
from diloco_cli.store.history.timeline import Timeline

_KINDS = {
    "anchor_mismatch",
    "chaos",
    "checkpoint_damaged",
    "checkpoint_failed",
    "faulty_island",
    "island_lost",
    "island_refused",
    "island_reset",
    "process_exited",
    "process_stuck",
    "recovery",
    "rollback",
    "shard_lost",
    "straggler",
    "syncer_promoted",
}
_ROLE_FIELDS = "island", "shard", "process", "target", "lost"  # the first that an event has says whom it concerns


class FaultRow(NamedTuple):
    seconds: float
    tokens: int
    event: str
    role: str
    what: str


class Alert(NamedTuple):
    title: str
    text: str


def fault_in(event: Event, timeline: Timeline) -> FaultRow | None:
    """Returns the event as a row of the table of faults, or None if it is neither a fault nor a recovery."""
    if event["event"] not in _KINDS:
        return None
    role = next((event[key] for key in _ROLE_FIELDS if key in event), SYNCER)
    what = sentences.describe(event, timeline.progress) or ""
    return FaultRow(round(timeline.now, 1), timeline.progress.tokens, event["event"], role, what)


def alert_of_end(state: str, reason: str) -> Alert | None:
    """Returns the alert for a run that has ended so, or None if that is what the user expects."""
    if state == "failed":
        return Alert("The run has failed", f"{reason}.")
    if is_cap(reason):
        text = f"It has stopped, since {reason}. Machines that you rent are still billed."
        return Alert("The run has reached its cap", text)
    return None


class Alarms:
    """Decides when to alert the user. Each trouble is raised once, and again only after it has been over."""

    def __init__(self, timeout_seconds: float, now: float) -> None:
        """Starts watching at `now`. What happened before then was for an earlier syncer to raise."""
        self._timeout = timeout_seconds
        self._start = now
        self._last_step = now
        self._last_full = now  # when no island was last seen missing
        self._raised: set[str] = set()

    def add(self, event: Event) -> Iterator[Alert]:
        """Takes the next event, and yields the alert for it if it has one."""
        match event:
            case {"event": "step" | "evaluating" | "training_began", "time": time}:
                self._last_step = max(self._last_step, time)
            case {"event": "process_exited", "is_given_up": True, "time": time} if time >= self._start:
                yield Alert("Out of restarts", f"{event['process']} {event['reason']}, and is not started again.")
            case {"event": "rollback" | "checkpoint_damaged" as kind, "time": time} if time >= self._start:
                title = "The run is rolled back" if kind == "rollback" else "A checkpoint is damaged"
                yield Alert(title, f"{sentences.recovery(event)}.")
            case {"event": "faulty_island", "action": "replace", "time": time} if time >= self._start:
                yield Alert("An island is faulty", f"{sentences.faulty_island(event)}.")
            case {"event": "warning", "lost_share": _, "time": time} if time >= self._start:
                yield Alert("The run is losing work", f"{event['message']}.")

    def check(self, progress: Progress, now: float) -> Iterator[Alert]:
        """Yields the alerts that follow from the run's state: it has ended early, stalled or lacked islands."""
        if progress.end:
            alert = alert_of_end(progress.end.get("state", ""), progress.end.get("reason", ""))
            if alert:
                yield from self._raise_once(alert, is_so=True)
            return
        active = sum(island.is_active for island in progress.islands.values())
        is_under_way = progress.began > progress.launched
        if active >= progress.active_slots or not is_under_way:
            self._last_full = now

        stalled = now - self._last_step if is_under_way else 0
        text = f"No island has stepped for {wording.span(stalled)}."
        yield from self._raise_once(Alert("The run has stalled", text), is_so=stalled > self._timeout)

        short = now - self._last_full
        text = f"{active} of {progress.active_slots} are training. Some have been missing for {wording.span(short)}."
        yield from self._raise_once(Alert("The run is short of islands", text), is_so=short > self._timeout)

    def _raise_once(self, alert: Alert, is_so: bool) -> Iterator[Alert]:
        """Yields the alert if its trouble has just begun."""
        if not is_so:
            self._raised.discard(alert.title)
        elif alert.title not in self._raised:
            yield alert
            self._raised.add(alert.title)
