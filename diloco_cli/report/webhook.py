"""Posts alerts to `alerts.url`. The URL is a secret, so no message here may hold it, or an error that quotes it."""

import contextlib
import html
import threading
from collections.abc import Callable
from http import HTTPStatus

from diloco_cli.errors import StorageError
from diloco_cli.report.faults import Alert
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.files.formats import read_if_intact, write_document
from diloco_cli.store.files.location import Location
from diloco_cli.store.personal import environment

FINISH_SECONDS = 5  # for which the end of a run waits for its last alerts
_REQUEST_SECONDS = 10
_FIRST_RETRY_SECONDS = 1
_LONGEST_RETRY_SECONDS = 30
_MOST_WAITING = 100
_PASSING_STATUSES = HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS


def variables_for_leader(spec: RunSpec) -> dict[str, str]:
    """Returns what hands the URL to the run's leader, on a machine that lacks the run's secrets."""
    url = spec.alerts.known_url
    return {environment.ALERTS_VARIABLE: url} if url else {}


def message(run_name: str, alert: Alert) -> dict[str, str]:
    """Returns the body of the request. Google Chat refuses any other field than `text`.

    Slack would take what stands in angle brackets for a link or a mention.
    """
    return {"text": html.escape(f"{run_name}: {alert.title}. {alert.text}", quote=False)}


class Webhook:
    """Delivers alerts in order on a thread of its own, and retries for as long as the endpoint is down."""

    def __init__(self, url: str, run_name: str, warn: Callable[[str], None], outbox: Location) -> None:
        """`outbox` is a file for the alerts that have yet to be delivered, where a successor finds them."""
        self._url = url
        self._run_name = run_name
        self._warn = warn
        self._outbox = outbox
        self._waiting: list[Alert] = []
        self._is_closing = False
        self._changed = threading.Condition()
        self._last_trouble: str | None = None
        self._thread = threading.Thread(target=self._deliver_all, name="webhook", daemon=True)
        self._thread.start()

    def send(self, alert: Alert) -> None:
        """Queues an alert. If the endpoint is far behind, it takes the place of the last one that waits."""
        with self._changed:
            self._waiting[_MOST_WAITING - 1 :] = [alert]
            self._changed.notify()

    def finish(self) -> None:
        """Waits a little for the last alerts. Only the end of the run calls it, since that has no successor."""
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        self._thread.join(FINISH_SECONDS)
        if self._thread.is_alive():
            self._warn(f"alerts.url has not taken the last alerts within {FINISH_SECONDS} s")

    def _deliver_all(self) -> None:
        self._take_over_outbox()
        delay = _FIRST_RETRY_SECONDS
        while alert := self._next_alert():
            if self._should_retry_after_posting(alert):
                self._write_outbox()
                with self._changed:  # a new alert, or the run's end, is reason to try again at once
                    self._changed.wait(_FIRST_RETRY_SECONDS if self._is_closing else delay)
                delay = min(2 * delay, _LONGEST_RETRY_SECONDS)
            else:
                delay = _FIRST_RETRY_SECONDS
                with self._changed:
                    del self._waiting[0]
                self._write_outbox()

    def _next_alert(self) -> Alert | None:
        """Waits for an alert, and returns the oldest. Returns None once the run has ended, and none is left."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_closing)
            return self._waiting[0] if self._waiting else None

    def _take_over_outbox(self) -> None:
        with contextlib.suppress(StorageError):
            stored = read_if_intact(self._outbox, "alerts") or {"alerts": []}
            with self._changed:
                self._waiting[:0] = [Alert(*alert) for alert in stored["alerts"]]

    def _write_outbox(self) -> None:
        with contextlib.suppress(StorageError):
            write_document(self._outbox, "alerts", {"alerts": list(self._waiting)})

    def _should_retry_after_posting(self, alert: Alert) -> bool:
        """Posts the alert once. Returns True if that has failed in a way that may pass."""
        import requests  # slow to import

        try:
            # After most redirects, the request would go on without its body.
            response = requests.post(
                self._url, json=message(self._run_name, alert), timeout=_REQUEST_SECONDS, allow_redirects=False
            )
        except requests.RequestException as error:
            self._note_trouble(f"alerts.url cannot be reached ({type(error).__name__}), and is tried again")
            return True
        status = response.status_code
        may_pass = status in _PASSING_STATUSES or status >= HTTPStatus.INTERNAL_SERVER_ERROR
        if status < HTTPStatus.MULTIPLE_CHOICES:
            self._last_trouble = None
        elif may_pass:
            self._note_trouble(f"alerts.url answers with status {status}, and is tried again")
        else:
            self._note_trouble(f"alerts.url refuses alerts with status {status}. Check the URL")
        return may_pass

    def _note_trouble(self, trouble: str) -> None:
        """Warns once of a trouble that goes on."""
        if trouble != self._last_trouble:
            self._warn(trouble)
        self._last_trouble = trouble
