"""Feeds W&B from a run's events, on a thread of its own: training never waits for it."""

import contextlib
import functools
import itertools
import os
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from diloco_cli import clock
from diloco_cli.errors import InputError, StorageError
from diloco_cli.report.faults import Alarms, Alert, FaultRow, fault_in
from diloco_cli.report.series import ROW_SECONDS, MetricsRow, Series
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

Mode = Literal["online", "offline", "disabled"]

_ENVIRONMENT_MODES: dict[str, Mode] = {
    "online": "online",
    "run": "online",
    "offline": "offline",
    "dryrun": "offline",
    "disabled": "disabled",
}


def requested_mode(spec: RunSpec) -> Mode | None:
    """None if it depends on whether the user is logged in. `wandb offline` and `wandb disabled` count too."""
    mode = _explicit_mode(spec)
    if mode:
        return mode
    mode_in_files = _ENVIRONMENT_MODES.get(_settings_in_files().mode)
    return None if mode_in_files == "online" else mode_in_files  # which is also what no setting gives


def _explicit_mode(spec: RunSpec) -> Mode | None:
    """Returns what the spec or the environment says, which is known without W&B's slow import."""
    if spec.wandb.mode != "auto":
        return spec.wandb.mode
    variable = os.environ.get("WANDB_MODE")
    if variable and variable not in _ENVIRONMENT_MODES:
        raise InputError(f"WANDB_MODE={variable} must be online, offline or disabled.")
    return _ENVIRONMENT_MODES.get(variable or "")


def check_login(spec: RunSpec) -> None:
    if _explicit_mode(spec) == "online" and not is_logged_in():
        raise InputError(
            "wandb.mode is online, but you are not logged in. Run `wandb login`, or use wandb.mode=offline."
        )


def _settings_in_files() -> "wandb.Settings":
    """Returns what W&B's own commands have stored, for this user and for the working directory."""
    _quieten()
    import wandb

    of_user = Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb", "settings").expanduser()
    settings = wandb.Settings(settings_system=str(of_user))
    settings.update_from_system_settings()
    return settings


def server_variables() -> dict[str, str]:
    """Returns the variables that lead a process on another machine to the user's own server and team."""
    stored = _settings_in_files()
    in_files = {
        f"WANDB_{key.upper()}": getattr(stored, key) for key in {"base_url", "entity"} & stored.model_fields_set
    }
    values = {name: os.environ.get(name) or in_files.get(name) for name in ("WANDB_BASE_URL", "WANDB_ENTITY")}
    return {name: value for name, value in values.items() if value}


def variables_for_syncer(spec: RunSpec) -> dict[str, str]:
    """Returns what makes a syncer elsewhere log as one started here would. It gets the key only if it will use it."""
    mode = requested_mode(spec)
    if mode in ("offline", "disabled"):
        return {"WANDB_MODE": str(mode)}
    key = api_key()
    return server_variables() | ({"WANDB_API_KEY": key} if key else {})


def api_key() -> str | None:
    """For a syncer on another machine."""
    server = os.environ.get("WANDB_BASE_URL") or _settings_in_files().base_url
    import wandb
    from wandb.sdk.lib.wbauth import read_netrc_auth

    try:
        return os.environ.get("WANDB_API_KEY") or read_netrc_auth(host=server)
    except wandb.Error as error:
        raise InputError(f"The W&B credentials cannot be used: {error}") from None


def is_logged_in() -> bool:
    """Looks for credentials, without a prompt or a request."""
    _quieten()
    import wandb

    try:
        return wandb.login(prompt=False, verify=False)
    except wandb.Error as error:
        raise InputError(f"The W&B credentials cannot be used: {error}") from None


@contextlib.contextmanager
def tracking(run: RunDirectory, spec: RunSpec, finish_seconds: float = FINISH_SECONDS) -> Iterator[None]:
    """Logs the whole run, but for the rows that W&B has already. So nothing is lost with a syncer that is killed."""
    if _explicit_mode(spec) == "disabled":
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


def track_end(run: RunDirectory, spec: RunSpec) -> None:
    """For a run that has ended with no syncer to tell W&B."""
    with contextlib.suppress(StorageError), tracking(run, spec):
        pass


def _quieten() -> None:
    """Must come before the import. An offline run would otherwise still send error reports."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_SILENT", "true")
    if os.environ.get("WANDB_MODE") == "":  # as templated environments leave it, and W&B refuses
        del os.environ["WANDB_MODE"]


def _log_to_wandb(run: RunDirectory, spec: RunSpec, events: EventWriter, began: float, ended: threading.Event) -> None:
    _quieten()
    import wandb

    mode = requested_mode(spec) or ("online" if is_logged_in() else "offline")
    if mode == "disabled":
        return
    folder = absolute(str(run.path) if isinstance(run.path, Disk) else ".")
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
        settings=wandb.Settings(console="off", finish_timeout=FINISH_SECONDS - 5),
    )
    for attempt in itertools.count():
        try:
            tracker = begin()
            break
        except wandb.errors.CommError as error:
            if not attempt:
                events.record("warning", message=f"W&B cannot be reached, and is tried again and again: {error}")
            if ended.wait(RETRY_SECONDS):
                return
    events.record("wandb", mode=mode, url=tracker.url if mode == "online" else None, folder=f"{folder}/wandb")
    # Tokens are a field, not W&B's own step, which drops any row that goes backwards.
    tracker.define_metric("*", step_metric="tokens")
    # A digest of its own, which is never ahead of what W&B has been given.
    reader = DigestedEvents(run, "wandb", _Logged(Timeline.of(spec), []))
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


class _Logged(NamedTuple):
    timeline: Timeline
    faults: list[FaultRow]  # the latest


class _Feed:
    def __init__(self, tracker: "wandb.Run", spec: RunSpec, logged: _Logged, began: float) -> None:
        self._tracker = tracker
        self._first_row = tracker.step
        self._series = Series(spec, logged.timeline)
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
            self._has_new_faults, self._table_due = False, time.monotonic() + _TABLE_SECONDS

    def _send(self, alerts: Iterable[Alert]) -> None:
        for alert in alerts:
            self._tracker.alert(alert.title, alert.text, level="WARN")

    def _log(self, row: MetricsRow, **media: object) -> None:
        if row.number >= self._first_row:
            self._tracker.log(row.values | media, step=row.number, commit=True)
