import tempfile
from unittest import mock

import pytest

from diloco_cli.errors import OutageError
from diloco_cli.protocol.actions import Stop
from diloco_cli.report import webhook
from diloco_cli.report.faults import Alert
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.location import Disk
from diloco_cli.worker.oversight import oversee_end, overseeing
from support.command import eventually, in_process
from support.made_up import MadeUpRun
from support.webhook import SECRET, Endpoint

FAILED = Stop("failed", "as the test says")


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr(webhook, "_FIRST_RETRY_SECONDS", 0.01)


def posted(url, *titles):
    warnings = []
    with tempfile.TemporaryDirectory() as folder:
        hook = webhook.Webhook(url, "<!channel> & co", warnings.append, Disk(folder) / "outbox")
        for title in titles:
            hook.send(Alert(title, "So it is."))
        hook.finish()
    assert SECRET not in str(warnings)
    return warnings


def test_alerts_arrive_in_order_through_an_outage_and_a_users_text_stays_text():
    with Endpoint(503, 503, 429) as endpoint:
        warnings = posted(endpoint.url, "One", "Two")
    assert endpoint.texts == [f"&lt;!channel&gt; &amp; co: {title}. So it is." for title in ("One", "Two")]
    assert warnings == [f"alerts.url answers with status {status}, and is tried again" for status in (503, 429)]


@pytest.mark.parametrize("status", [302, 404])
def test_a_refusal_is_reported_and_not_repeated(status):
    with Endpoint(status) as endpoint:
        assert posted(endpoint.url, "One", "Two") == [f"alerts.url refuses alerts with status {status}. Check the URL"]
    assert len(endpoint.texts) == 1


def test_an_endpoint_that_hangs_holds_nothing_up(tmp_path, monkeypatch):
    monkeypatch.setattr(webhook, "FINISH_SECONDS", 0)
    with Endpoint(None) as endpoint:
        hook = webhook.Webhook(endpoint.url, "run", (warnings := []).append, Disk(str(tmp_path / "outbox")))
        hook.send(Alert("One", ""))
        hook.finish()
        assert warnings == ["alerts.url has not taken the last alerts within 0 s"]
        endpoint.wake()
        eventually(lambda: not hook._thread.is_alive(), "the alert to be taken")  # or it would go on trying the port


def test_a_leader_does_not_wait_for_a_dead_endpoint_and_its_successor_posts_what_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr(webhook, "_FIRST_RETRY_SECONDS", 3600)
    with Endpoint() as dead:
        run = MadeUpRun(tmp_path, f"alerts.url={dead.url}", "wandb.mode=disabled", "wandb.alert_seconds=0.01").save()
    with mock.patch.object(webhook.Webhook, "finish") as finish, overseeing(run, run.spec):
        eventually(run.unposted_alerts.read, "an alert to wait")
    finish.assert_not_called()
    with Endpoint() as endpoint:
        oversee_end(run, run.spec.with_values("alerts", url=endpoint.url), FAILED)
    assert [text.split(". ")[0] for text in endpoint.texts] == ["None: The run has stalled", "None: The run has failed"]


def test_an_outage_of_the_storage_is_posted_and_an_earlier_launchs_end_is_not(tmp_path):
    with Endpoint() as endpoint:
        settings = f"alerts.url={endpoint.url}", "wandb.mode=disabled"
        run = MadeUpRun(tmp_path, *settings, name="mine").save("failed")
        listings = [run.events.entries()] * 3  # for the writer, and the first look
        with (
            overseeing(run, run.spec.with_values("failure", outage_seconds=0.01)),
            mock.patch.object(Disk, "entries", side_effect=lambda: listings.pop() if listings else _fail()),
        ):
            eventually(lambda: endpoint.texts, "an alert")
    assert endpoint.texts == ["mine: The run cannot reach its storage. here cannot be read: no answer."]


def _fail():
    raise OutageError("here", "no answer", "read")


@pytest.mark.parametrize("source", ["secrets", "variable", "nowhere"])
def test_a_leader_finds_the_url_and_posts_a_failure_without_wandb(tmp_path, monkeypatch, capsys, source):
    with Endpoint() as endpoint:
        run = MadeUpRun(tmp_path, f"alerts.url={endpoint.url}", "wandb.mode=disabled", name="mine").save("failed")
        if source != "secrets":
            run.secrets.remove()
        if source == "variable":
            monkeypatch.setenv("DILOCO_ALERTS_URL", endpoint.url)
        oversee_end(run, RunDirectory(tmp_path).read_spec(), FAILED)
    if source == "nowhere":
        assert "Set DILOCO_ALERTS_URL" in capsys.readouterr().err
        assert "with alerts.url=null" in in_process("resume", tmp_path).stderr
    else:
        assert endpoint.texts == ["mine: The run has failed. as the test says."]


@pytest.mark.parametrize(("overrides", "expected"), [((), "https://new"), (("alerts.url=null",), None)])
def test_a_resume_takes_a_new_url_from_the_variable(tmp_path, monkeypatch, overrides, expected):
    MadeUpRun(tmp_path, "alerts.url=https://revoked").save("stopped")
    monkeypatch.setenv("DILOCO_ALERTS_URL", "https://new")
    with mock.patch("diloco_cli.cli.commands.resume.resume", return_value=0) as resume:
        in_process("resume", tmp_path, *overrides)
    assert resume.call_args.args[2].alerts.url == expected


def test_a_url_must_be_one_and_is_not_repeated():
    message = in_process("plan", f"alerts.url=hooks.example.org/{SECRET}").stderr
    assert ("must be a URL that begins with https://" in message, SECRET in message) == (True, False)
