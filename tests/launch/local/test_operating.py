"""One run as an operator has it: scraped by a real Prometheus through a storm, with a webhook and a cap."""

import contextlib
import json
import re
import shutil
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

from support.command import ENDLESS, NIMBLE, Background, diloco, events, eventually, in_process, status, summary
from support.s3 import free_ports
from support.webhook import SECRET, Endpoint

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus")]
RULES = Path(__file__).parents[3] / "docs/examples/alerts.yaml"
POOLS = "+topology.pools={cpus: {count: 2, accelerator: cpu-1, price_per_hour: 1800}}"  # 1 a second, for both
JOB = *(key for key in (*ENDLESS, *NIMBLE) if key != "topology.count=2"), "topology=fleet", POOLS


def get(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=10) as answer:
        return answer.read()


@contextlib.contextmanager
def prometheus(folder, target):
    """Gives a function that returns the series of a query."""
    scraping = {"job_name": "diloco", "static_configs": [{"targets": [target]}]}
    config = {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}, "scrape_configs": [scraping]}
    (folder / "prometheus.yml").write_text(json.dumps(config | {"rule_files": [str(RULES)]}))
    address = f"127.0.0.1:{free_ports(1)[0]}"
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", "--log.level=error"]

    def query(text):
        answer = get(f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': text})}")
        return json.loads(answer)["data"]["result"] if answer else []

    with subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=folder) as server:
        try:
            yield query
        finally:
            server.kill()


def status_once_merged(run):
    """Returns the run's status if some island is training, and the storm has let a round through."""
    report = status(run)
    return report if report["eta_seconds"] and report["rounds"] else None


def test_a_run_is_scraped_through_a_storm_and_stops_at_its_cap_and_resumes_with_a_higher_one(tmp_path):
    path = tmp_path / "run"
    with contextlib.ExitStack() as stack:
        endpoint = stack.enter_context(Endpoint())
        alerts = f"alerts.url={endpoint.url}", "wandb.mode=offline", "wandb.alert_seconds=1"
        run = stack.enter_context(Background.train(path, *JOB, *alerts, "chaos=storm", "chaos.every_seconds=3"))
        run.until("launched")
        metrics = stack.enter_context(Background(path, "metrics", path, "--port=0"))
        target = eventually(lambda: re.search(r"http://(127\.0\.0\.1:\d+)/metrics", metrics.output), "the metrics")[1]
        query = stack.enter_context(prometheus(tmp_path, target))

        firing = eventually(lambda: query('ALERTS{alertname="DilocoIslandWasLost",alertstate="firing"}'), "the rule")
        assert firing[0]["metric"]["island"] in {event["island"] for event in events(path, "island_lost")}
        for figure in "step_seconds", "memory_bytes", "round_trip_seconds", "link_bytes_per_second":
            eventually(lambda name=figure: len(query(f"max_over_time(diloco_island_{name}[5m]) > 0")) == 2, figure)
        live = eventually(lambda: status_once_merged(run), "a rate and a round")
        assert min(live[key] for key in ("loss", "tokens_per_second", "goodput", "cost")) > 0
        subprocess.run(["promtool", "check", "metrics"], input=get(f"http://{target}/metrics"), check=True)
        subprocess.run(["promtool", "check", "rules", RULES], check=True)
        assert (in_process("stop", path).returncode, run.wait()) == (0, 0)

        stopped = summary(path)
        refused = in_process("resume", path, "train.max_cost=1")
        assert (refused.returncode, "Resume it with a higher cap" in refused.stderr) == (2, True)
        cap = round(stopped["cost"]) + 15
        resumed = diloco("resume", path, "chaos=none", f"train.max_cost={cap}")
        assert (resumed.returncode, "It has cost" in resumed.stdout) == (0, True), resumed.stdout + resumed.stderr
        capped = summary(path)
        assert (capped["state"], capped["reason"]) == ("stopped", f"it has reached train.max_cost={cap}")
        assert cap <= capped["cost"] == pytest.approx(3600 * capped["hours"])
        assert "The run has reached its cap" in endpoint.texts[-1]
        eventually(lambda: query(f"diloco_cost_total >= {cap}"), "the metrics of the second launch")
        # Prometheus waits for no longer than its interval, which one hiccup of a busy machine exceeds.
        was_never_refused = "min_over_time((up + (scrape_duration_seconds >= bool 1))[10m:500ms]) > bool 0"
        assert [series["value"][1] for series in query(was_never_refused)] == ["1"]

    holders = [file.name for file in path.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]
    assert (holders, SECRET in run.output + resumed.stdout) == (["spec.env.json"], False)
