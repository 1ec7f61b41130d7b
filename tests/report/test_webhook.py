import pytest

from diloco_cli.report import webhook
from diloco_cli.report.faults import Alert
from diloco_cli.store.directory import RunDirectory
from diloco_cli.worker.oversight import oversee_end
from support.command import events, eventually, in_process
from support.made_up import MadeUpRun
from support.webhook import SECRET, Endpoint


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr(webhook, "_RETRY_SECONDS", (0.01,))


def posted(url, *titles):
    warnings = []
    with webhook.Webhook(url, "<!channel> & co", warnings.append) as hook:
        for title in titles:
            hook.send(Alert(title, "So it is."))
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


def test_an_endpoint_that_hangs_or_is_dead_holds_nothing_up(monkeypatch):
    monkeypatch.setattr(webhook, "FINISH_SECONDS", 0)
    monkeypatch.setattr(webhook, "_RETRY_SECONDS", (3600,))
    with Endpoint(None) as endpoint:
        assert posted(endpoint.url, *["One"] * 1000) == ["alerts.url has not taken the last alerts within 0 s"]
    warnings = []
    webhook.Webhook(endpoint.url, "run", warnings.append).send(Alert("One", ""))
    assert eventually(lambda: warnings, "a warning") == [
        "alerts.url cannot be reached (ConnectionError), and is tried again"
    ]


@pytest.mark.parametrize("source", ["secrets", "variable", "nowhere"])
def test_a_leader_finds_the_url_and_posts_a_failure_without_wandb(tmp_path, monkeypatch, source):
    with Endpoint() as endpoint:
        run = MadeUpRun(tmp_path, f"alerts.url={endpoint.url}", "wandb.mode=disabled", name="mine").save("failed")
        if source != "secrets":
            run.secrets.remove()
        if source == "variable":
            monkeypatch.setenv("DILOCO_ALERTS_URL", endpoint.url)
        oversee_end(run, RunDirectory(tmp_path).read_spec())
    if source == "nowhere":
        assert "Set DILOCO_ALERTS_URL" in events(tmp_path, "warning")[0]["message"]
        assert "with alerts.url=null" in in_process("resume", tmp_path).stderr
    else:
        assert endpoint.texts == ["mine: The run has failed. as the test says."]


def test_a_url_must_be_one():
    assert "must be a URL that begins with https://" in in_process("plan", "alerts.url=hooks.example.org/x").stderr
