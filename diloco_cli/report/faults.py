"""A run's faults and recoveries, as rows of a table and as alerts."""

from collections.abc import Iterator
from typing import NamedTuple

from diloco_cli import wording
from diloco_cli.report import sentences
from diloco_cli.spec.topology import SYNCER
from diloco_cli.store.history.events import Event
from diloco_cli.store.history.progress import Progress
from diloco_cli.store.history.timeline import Timeline

_KINDS = {
    *("chaos", "island_lost", "island_refused", "island_reset", "anchor_mismatch", "straggler", "recovery"),
    *("shard_lost", "faulty_island"),
    *("process_exited", "process_stuck", "syncer_promoted", "checkpoint_failed", "checkpoint_damaged", "rollback"),
}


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
    if event["event"] not in _KINDS:
        return None
    role = next((event[key] for key in ("island", "shard", "process", "target", "lost") if key in event), SYNCER)
    what = sentences.describe(event, timeline.progress) or ""
    return FaultRow(round(timeline.now, 1), timeline.progress.tokens, event["event"], role, what)


class Alarms:
    """Each trouble is raised once, and again only after it has been over."""

    def __init__(self, timeout_seconds: float, now: float) -> None:
        """What happened before `now` was for an earlier syncer to raise."""
        self._timeout = timeout_seconds
        self._start = now
        self._last_step = self._last_full = now
        self._raised: set[str] = set()

    def add(self, event: Event) -> Iterator[Alert]:
        match event:
            case {"event": "step" | "training_began", "time": time}:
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
        if progress.end.get("state") == "failed":
            yield from self._raise(True, "The run has failed", f"{progress.end['reason']}.")
        if progress.end:
            return
        active = sum(each.is_active for each in progress.islands.values())
        is_under_way = progress.began > progress.launched
        if active >= progress.active_slots or not is_under_way:
            self._last_full = now
        stalled = now - self._last_step if is_under_way else 0
        short = now - self._last_full
        text = f"No island has stepped for {wording.span(stalled)}."
        yield from self._raise(stalled > self._timeout, "The run has stalled", text)
        text = f"{active} of {progress.active_slots} are training. Some have been missing for {wording.span(short)}."
        yield from self._raise(short > self._timeout, "The run is short of islands", text)

    def _raise(self, is_so: bool, title: str, text: str) -> Iterator[Alert]:
        if is_so and title not in self._raised:
            yield Alert(title, text)
        (self._raised.add if is_so else self._raised.discard)(title)
