import re
import socket
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from support.command import in_process
from support.made_up import MadeUpRun

NAME = 'a "name"\\ of\ntwo lines'


def test_metrics_have_the_figures_of_status_and_all_that_the_example_rules_use(tmp_path):
    run = MadeUpRun(tmp_path, "topology.count=2", name=NAME)
    run.train(3)
    run.kill("island-1", restart_in=1)
    run.record("traffic", island="island-0", bytes_up=0, bytes_down=0, gbps=0.8, round_trip_seconds=0.08)
    families = list(text_string_to_metric_families(in_process("metrics", run.save("failed").path, "--once").stdout))
    samples = [sample for family in families for sample in family.samples]
    assert {sample.labels.pop("run") for sample in samples} == {NAME}
    values = {(sample.name.removeprefix("diloco_"), *sample.labels.values()): sample.value for sample in samples}
    expected = {("tokens",): 48, ("state", "failed"): 1, ("state", "running"): 0, ("elapsed_seconds_total",): 13}
    expected |= {("island_lost_total", "island-1"): 1, ("island_link_bytes_per_second", "island-0"): 1e8}
    assert expected.items() <= values.items()
    assert ("cost_total",) not in values

    rules = (Path(__file__).parents[2] / "docs/examples/alerts.yaml").read_text()
    used = {name.removesuffix("_total") for name in re.findall(r"diloco_\w+", rules)}
    assert used <= {family.name for family in families}


def test_a_port_that_is_taken_is_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = in_process("metrics", MadeUpRun(tmp_path).save("finished").path, "--port", taken.getsockname()[1])
    assert (result.returncode, "Choose another --port" in result.stderr) == (2, True)
