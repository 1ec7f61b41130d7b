"""What the process that leads a run does beside its loop: W&B, alerts, caps and the digest.

All of it follows the run's events on other threads, so training never waits for it.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from diloco_cli import clock
from diloco_cli.errors import StorageError, warn
from diloco_cli.protocol.actions import Stop
from diloco_cli.report import webhook
from diloco_cli.report.faults import Alarms, Alert, alert_of_end
from diloco_cli.report.tracking import tracking
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.history.caps import has_caps, reached_cap
from diloco_cli.store.history.digest import RunFollower
from diloco_cli.store.history.events import EventWriter
from diloco_cli.store.personal import environment

_WATCH_SECONDS = 0.25  # between two looks at a disk, for alerts and caps
_DIGEST_SECONDS = 60


@contextlib.contextmanager
def overseeing(run: RunDirectory, spec: RunSpec) -> Iterator[None]:
    """Logs the run, raises its alerts and holds it to its caps, while the block lasts."""
    with tracking(run, spec), contextlib.ExitStack() as stack:
        hook = None
        if spec.alerts.url:
            events = stack.enter_context(EventWriter(run.events, "alerts"))
            hook = _webhook_of(run, spec, lambda message: events.record("warning", message=message))
        with _Overseer(run, spec, hook):
            yield


def oversee_end(run: RunDirectory, spec: RunSpec, stop: Stop) -> None:
    """Raises and logs the end of a run that has no leader to do so. The alert does not need the run's storage."""
    alert = alert_of_end(stop.state, stop.reason)
    hook = _webhook_of(run, spec, warn) if alert and spec.alerts.url else None
    if alert and hook:
        hook.send(alert)
    with contextlib.suppress(StorageError), tracking(run, spec):
        pass
    if hook:
        hook.finish()


def _webhook_of(run: RunDirectory, spec: RunSpec, complain: Callable[[str], None]) -> webhook.Webhook | None:
    """Returns the run's webhook, or None with a warning if this process was not given its URL."""
    url = spec.alerts.known_url
    if not url:
        complain(f"no alert is posted, since this machine lacks alerts.url. Set {environment.ALERTS_VARIABLE} here")
        return None
    return webhook.Webhook(url, str(spec.run.name), complain, run.unposted_alerts)


class _Overseer(contextlib.AbstractContextManager["_Overseer"]):
    """Follows the run on a thread. That also keeps the digest recent, where no supervisor does."""

    def __init__(self, run: RunDirectory, spec: RunSpec, hook: webhook.Webhook | None) -> None:
        self._run = run
        self._spec = spec
        self._hook = hook
        self._began = clock.now()
        self._alarms = Alarms(spec.wandb.alert_seconds, self._began)
        self._follower: RunFollower | None = None
        self._has_run_ended = False
        self._storage_alert_due = math.inf
        self._leaving = threading.Event()
        is_watchful = bool(hook) or has_caps(spec)
        self._seconds = max(_WATCH_SECONDS, run.path.poll_seconds) if is_watchful else _DIGEST_SECONDS
        self._thread = threading.Thread(target=self._keep_looking, name="oversight", daemon=True)
        if is_watchful or not spec.is_on_this_machine:
            self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._leaving.set()
        if self._hook:
            self._thread.join(webhook.FINISH_SECONDS)
            if self._has_run_ended:  # a successor is not kept waiting, and posts what is left
                self._hook.finish()

    def _keep_looking(self) -> None:
        while not self._leaving.wait(self._seconds):
            self._look()
        if self._hook:  # how the run has ended may be an alert
            self._look()

    def _look(self) -> None:
        self._read_events()
        if self._follower is None:
            return
        progress = self._follower.progress
        self._has_run_ended = bool(progress.end) and progress.end["time"] >= self._began
        if progress.end and not self._has_run_ended:  # that is the end of an earlier launch
            return
        self._post(self._alarms.check(progress, progress.now()))
        reason = reached_cap(self._spec, progress.meter.reading(progress.now()))
        if reason and not progress.end:
            self._stop_the_run(reason)

    def _read_events(self) -> None:
        """Reads the new events, and raises one alert if the storage stays out for half as long as the run waits."""
        try:
            self._follower = self._follower or RunFollower(self._run, self._spec, catches_up=False)
            for event in self._follower.follow():
                self._post(self._alarms.add(event))
            self._storage_alert_due = time.monotonic() + self._spec.failure.outage_seconds / 2
        except StorageError as error:
            if time.monotonic() >= self._storage_alert_due:
                self._storage_alert_due = math.inf
                self._post([Alert("The run cannot reach its storage", f"{error}.")])

    def _post(self, alerts: Iterable[Alert]) -> None:
        for alert in alerts:
            if self._hook:
                self._hook.send(alert)

    def _stop_the_run(self, reason: str) -> None:
        """Makes the request that `diloco stop` does, which a successor of this process obeys too."""
        with contextlib.suppress(StorageError):
            if not self._run.read_stop():
                self._run.request_stop(Stop("stopped", reason))
