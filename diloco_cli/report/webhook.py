"""Posts alerts to `alerts.url`. The URL is a secret, so no message here may hold it, or an error that quotes it."""

import contextlib
import html
import itertools
import queue
import threading
import time
from collections.abc import Callable
from http import HTTPStatus

from diloco_cli.report.faults import Alert
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.personal import environment

FINISH_SECONDS = 5  # for which the end of a run waits for its last alerts
_REQUEST_SECONDS = 10
_RETRY_SECONDS = (1, 5, 30)  # the last one repeats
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


class Webhook(contextlib.AbstractContextManager["Webhook"]):
    """Delivers alerts in order on a thread of its own, and retries for as long as the endpoint is down."""

    def __init__(self, url: str, run_name: str, warn: Callable[[str], None]) -> None:
        self._url = url
        self._run_name = run_name
        self._warn = warn
        self._waiting = queue.SimpleQueue[Alert | None]()  # None comes last
        self._last_trouble: str | None = None
        self._thread = threading.Thread(target=self._deliver_all, name="webhook", daemon=True)
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._waiting.put(None)
        self._thread.join(FINISH_SECONDS)
        if self._thread.is_alive():
            self._warn(f"alerts.url has not taken the last alerts within {FINISH_SECONDS} s")

    def send(self, alert: Alert) -> None:
        """Queues an alert, unless the endpoint is too far behind."""
        if self._waiting.qsize() < _MOST_WAITING:
            self._waiting.put(alert)

    def _deliver_all(self) -> None:
        for alert in iter(self._waiting.get, None):
            delays = itertools.chain(_RETRY_SECONDS, itertools.repeat(_RETRY_SECONDS[-1]))
            while self._should_retry_after_posting(alert):
                time.sleep(next(delays))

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
