"""Feeds W&B from a run's events, on a thread of its own: training never waits for it."""

import contextlib
import netrc
import os
import threading
from collections.abc import Iterator
from typing import Literal
from urllib.parse import urlsplit

from diloco_cli.errors import InputError, StorageError
from diloco_cli.report.series import ROW_SECONDS, Series
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.events import EventReader, EventWriter
from diloco_cli.store.location import Disk, absolute

FINISH_SECONDS = 30

Mode = Literal["online", "offline", "disabled"]

_ENVIRONMENT_MODES: dict[str, Mode] = {
    "online": "online",
    "run": "online",
    "offline": "offline",
    "dryrun": "offline",
    "disabled": "disabled",
}


def requested_mode(spec: RunSpec) -> Mode | None:
    """None if it depends on whether the user is logged in."""
    if spec.wandb.mode != "auto":
        return spec.wandb.mode
    if (variable := os.environ.get("WANDB_MODE")) and variable not in _ENVIRONMENT_MODES:
        raise InputError(f"WANDB_MODE={variable} must be online, offline or disabled.")
    return _ENVIRONMENT_MODES.get(variable or "")


def check_login(spec: RunSpec) -> None:
    if requested_mode(spec) == "online" and not is_logged_in():
        raise InputError(
            "wandb.mode is online, but you are not logged in. Run `wandb login`, or use wandb.mode=offline."
        )


def api_key() -> str | None:
    """For a syncer on another machine."""
    host = urlsplit(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    with contextlib.suppress(OSError, netrc.NetrcParseError):
        return os.environ.get("WANDB_API_KEY") or netrc.netrc(os.environ.get("NETRC")).hosts.get(host, (None,))[-1]
    return None


def is_logged_in() -> bool:
    """Looks for credentials, without a prompt or a request."""
    _quieten()
    import wandb

    try:
        return wandb.login(prompt=False, verify=False)
    except wandb.Error as error:
        raise InputError(f"The W&B credentials cannot be used: {error}") from None


@contextlib.contextmanager
def tracking(run: RunDirectory, spec: RunSpec, since: float, finish_seconds: float = FINISH_SECONDS) -> Iterator[None]:
    """Logs what has happened from the time `since`, up to which an earlier syncer did."""
    if requested_mode(spec) == "disabled":
        yield
        return
    ended = threading.Event()
    with EventWriter(run.events, "wandb") as events:

        def follow() -> None:
            try:
                _log_to_wandb(run, spec, since, events, ended)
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


def _quieten() -> None:
    """Must come before the import. An offline run would otherwise still send error reports."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_SILENT", "true")
    if os.environ.get("WANDB_MODE") == "":  # as templated environments leave it, and W&B refuses
        del os.environ["WANDB_MODE"]


def _log_to_wandb(run: RunDirectory, spec: RunSpec, since: float, events: EventWriter, ended: threading.Event) -> None:
    _quieten()
    import wandb

    mode = requested_mode(spec) or ("online" if is_logged_in() else "offline")
    folder = absolute(str(run.path) if isinstance(run.path, Disk) else ".")
    tracker = wandb.init(
        mode=mode,
        dir=folder,
        id=spec.wandb.id,
        resume="allow" if mode == "online" else None,
        name=spec.run.name,
        project=spec.wandb.project,
        entity=spec.wandb.entity,
        group=spec.wandb.group,
        config=spec.model_dump(mode="json"),
        settings=wandb.Settings(console="off", finish_timeout=FINISH_SECONDS - 5),
    )
    events.record("wandb", mode=mode, url=tracker.url if mode == "online" else None, folder=f"{folder}/wandb")
    # Tokens are a field, not W&B's own step, which drops any row that goes backwards.
    tracker.define_metric("*", step_metric="tokens")
    reader, series = EventReader(run.events), Series(spec)
    is_last_pass = False
    while not is_last_pass:
        is_last_pass = ended.wait(max(ROW_SECONDS, 5 * run.path.poll_seconds))
        try:
            news = reader.read_new()
        except StorageError:
            continue
        for event in news:
            for row in series.add(event):
                # A killed syncer may not have sent its last rows, and a repeat is better than a gap.
                if event["time"] > since - 2 * ROW_SECONDS:
                    tracker.log(row)
    if not series.progress.end:
        return  # the run goes on under a successor
    summary = series.progress.summary()
    tracker.summary.update(summary)
    tracker.finish(exit_code=0 if summary["state"] in ("finished", "stopped") else 1)
