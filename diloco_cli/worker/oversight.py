"""What the process that leads a run does beside its loop: W&B, alerts, caps and the digest.

All of it follows the run's events on other threads, so training never waits for it.
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator

from diloco_cli import clock
from diloco_cli.errors import StorageError
from diloco_cli.protocol.actions import Stop
from diloco_cli.report import webhook
from diloco_cli.report.faults import Alarms, Alert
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
    with tracking(run, spec), _webhook_of(run, spec) as hook, _Overseer(run, spec, hook):
        yield


def oversee_end(run: RunDirectory, spec: RunSpec) -> None:
    """Logs and raises what is left of a run that has ended with no leader to do so."""
    with contextlib.suppress(StorageError), overseeing(run, spec):
        pass


@contextlib.contextmanager
def _webhook_of(run: RunDirectory, spec: RunSpec) -> Iterator[webhook.Webhook | None]:
    """Gives the run's webhook, or None if it has none."""
    if not spec.alerts.url:
        yield None
        return
    with EventWriter(run.events, "alerts") as events:

        def warn(message: str) -> None:
            events.record("warning", message=message)

        url = spec.alerts.known_url
        if not url:
            warn(f"no alert is posted, since this machine lacks alerts.url. Set {environment.ALERTS_VARIABLE} here")
        with webhook.Webhook(url, str(spec.run.name), warn) if url else contextlib.nullcontext() as hook:
            yield hook


class _Overseer(contextlib.AbstractContextManager["_Overseer"]):
    """Follows the run on a thread. That also keeps the digest recent, where no supervisor does."""

    def __init__(self, run: RunDirectory, spec: RunSpec, hook: webhook.Webhook | None) -> None:
        self._run = run
        self._spec = spec
        self._hook = hook
        self._alarms = Alarms(spec.wandb.alert_seconds, clock.now())
        self._follower: RunFollower | None = None
        self._ended = threading.Event()
        is_watchful = bool(hook) or has_caps(spec)
        self._seconds = max(_WATCH_SECONDS, run.path.poll_seconds) if is_watchful else _DIGEST_SECONDS
        self._thread = threading.Thread(target=self._keep_looking, name="oversight", daemon=True)
        if is_watchful or not spec.is_on_this_machine:
            self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        if self._hook:
            self._thread.join(webhook.FINISH_SECONDS)

    def _keep_looking(self) -> None:
        while not self._ended.wait(self._seconds):
            self._look()
        if self._hook:  # how the run has ended may be an alert
            self._look()

    def _look(self) -> None:
        with contextlib.suppress(StorageError):
            self._follower = self._follower or RunFollower(self._run, self._spec, catches_up=False)
            for event in self._follower.follow():
                self._post(self._alarms.add(event))
        if self._follower is None:
            return
        # These go on while the storage is down.
        progress = self._follower.progress
        self._post(self._alarms.check(progress, progress.now()))
        reason = reached_cap(self._spec, progress.meter.reading(progress.now()))
        if reason and not progress.end:
            self._stop_the_run(reason)

    def _post(self, alerts: Iterable[Alert]) -> None:
        for alert in alerts:
            if self._hook:
                self._hook.send(alert)

    def _stop_the_run(self, reason: str) -> None:
        """Makes the request that `diloco stop` does, which a successor of this process obeys too."""
        with contextlib.suppress(StorageError):
            if not self._run.read_stop():
                self._run.request_stop(Stop("stopped", reason))
