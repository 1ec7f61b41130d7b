"""Feeds W&B from a run's events, on a thread of its own: training never waits for it."""

import contextlib
import functools
import itertools
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from diloco_cli import clock
from diloco_cli.errors import StorageError
from diloco_cli.report.faults import Alarms, Alert, FaultRow, fault_in
from diloco_cli.report.series import ROW_SECONDS, MetricsRow, Series
from diloco_cli.report.wandb_account import explicit_mode, is_logged_in, quieten, requested_mode
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.location import Disk, absolute
from diloco_cli.store.history.digest import DigestedEvents
from diloco_cli.store.history.events import Event, EventWriter
from diloco_cli.store.history.timeline import Timeline
from diloco_cli.store.personal import environment

if TYPE_CHECKING:
    import wandb

FINISH_SECONDS = 30
RETRY_SECONDS = 60
_TABLE_ROWS = 1000
_TABLE_SECONDS = 60  # between two versions of the table, each of which is stored whole


@contextlib.contextmanager
def tracking(run: RunDirectory, spec: RunSpec, finish_seconds: float = FINISH_SECONDS) -> Iterator[None]:
    """Logs the run to W&B while the block lasts.

    It logs the whole run, apart from the rows that W&B has already, so nothing is lost with a syncer that is killed.
    """
    if explicit_mode(spec) == "disabled":
        yield
        return
    ended = threading.Event()
    began = clock.now()
    with EventWriter(run.events, "wandb") as events:

        def follow() -> None:
            try:
                _log_to_wandb(run, spec, events, began, ended)
            except Exception as error:
                events.record("warning", message=f"W&B logging has stopped: {error}")

        thread = threading.Thread(target=follow, name="wandb", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join(finish_seconds)
            if thread.is_alive():
                events.record("warning", message=f"W&B did not finish within {finish_seconds:g} s")


def _log_to_wandb(run: RunDirectory, spec: RunSpec, events: EventWriter, began: float, ended: threading.Event) -> None:
    """Feeds W&B until `ended` is set, and then finishes its run if ours has ended too."""
    tracker = _start_tracker(run, spec, events, ended)
    if tracker is None:
        return
    # Tokens are a field, not W&B's own step, which drops any row that goes backwards.
    tracker.define_metric("*", step_metric="tokens")
    # This reader keeps a digest of its own, which is never ahead of what W&B has been given.
    reader = DigestedEvents(run, "wandb", _Logged(Timeline.of(spec), faults=[]))
    feed = _Feed(tracker, spec, reader.state, began)

    is_last_pass = False
    while not is_last_pass:
        is_last_pass = ended.wait(max(ROW_SECONDS, 5 * run.path.poll_seconds))
        with contextlib.suppress(StorageError):
            feed.take(reader.read_new(), is_last_pass)

    if not feed.progress.end:
        return  # the run goes on under a successor
    summary = reader.state.timeline.summary()
    tracker.summary.update(summary)
    tracker.finish(exit_code=0 if summary["state"] in ("finished", "stopped") else 1)


def _start_tracker(run: RunDirectory, spec: RunSpec, events: EventWriter, ended: threading.Event) -> "wandb.Run | None":
    """Starts or resumes W&B's run. Returns None if W&B is disabled, or cannot be reached before `ended` is set."""
    quieten()
    import wandb

    mode = requested_mode(spec) or ("online" if is_logged_in() else "offline")
    if mode == "disabled":
        return None
    folder = absolute(str(run.path) if isinstance(run.path, Disk) else ".")
    # W&B's metadata include the command line.
    is_url_an_argument = any(str(spec.alerts.url) in argument for argument in sys.argv if spec.alerts.url)
    begin = functools.partial(
        wandb.init,
        mode=mode,
        dir=folder,
        id=spec.wandb.id,
        resume="allow" if mode == "online" else None,
        name=spec.run.name,
        project=spec.wandb.project,
        entity=spec.wandb.entity,
        group=spec.wandb.group,
        config=environment.withheld(spec).model_dump(mode="json"),
        settings=wandb.Settings(console="off", finish_timeout=FINISH_SECONDS - 5, x_disable_meta=is_url_an_argument),
    )
    for attempt in itertools.count():
        try:
            tracker = begin()
            break
        except wandb.errors.CommError as error:
            if attempt == 0:
                events.record("warning", message=f"W&B cannot be reached, and is tried again and again: {error}")
            if ended.wait(RETRY_SECONDS):
                return None
    events.record("wandb", mode=mode, url=tracker.url if mode == "online" else None, folder=f"{folder}/wandb")
    return tracker


class _Logged(NamedTuple):
    """The state that follows from the events that W&B has been given."""

    timeline: Timeline
    faults: list[FaultRow]  # the latest


class _Feed:
    """Passes events on to W&B as rows of metrics, alerts and a table of faults."""

    def __init__(self, tracker: "wandb.Run", spec: RunSpec, logged: _Logged, began: float) -> None:
        self._tracker = tracker
        self._first_row = tracker.step
        self._series = Series(logged.timeline)
        # The webhook has alarms of its own, so that it gets them while W&B is off or out of reach.
        self._alarms = Alarms(spec.wandb.alert_seconds, began)
        self.progress = self._series.progress
        self._faults = logged.faults
        self._has_new_faults = False
        self._table_due = 0.0

    def take(self, events: Iterable[Event], are_the_last: bool) -> None:
        import wandb

        for event in events:
            for row in self._series.add(event):
                self._log(row)
            self._send(self._alarms.add(event))
            fault = fault_in(event, self._series.timeline)
            if fault:
                self._faults.append(fault)
                del self._faults[:-_TABLE_ROWS]
                self._has_new_faults = True
        self._send(self._alarms.check(self.progress, self.progress.now()))
        if self._has_new_faults and (are_the_last or time.monotonic() >= self._table_due):
            table = wandb.Table(columns=list(FaultRow._fields), data=list(map(list, self._faults)))
            self._log(self._series.row({"tokens": self.progress.tokens}), faults=table)
            self._has_new_faults = False
            self._table_due = time.monotonic() + _TABLE_SECONDS

    def _send(self, alerts: Iterable[Alert]) -> None:
        for alert in alerts:
            self._tracker.alert(alert.title, alert.text, level="WARN")

    def _log(self, row: MetricsRow, **media: object) -> None:
        """Logs a row, unless W&B has it already from an earlier syncer."""
        if row.number >= self._first_row:
            self._tracker.log(row.values | media, step=row.number, commit=True)
