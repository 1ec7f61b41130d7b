import json

import pytest

from diloco_cli.worker.health.diagnostics import Reading, flags
from support.command import diloco


@pytest.mark.slow
def test_it_saves_a_baseline_and_flags_what_falls_below_it(tmp_path):
    result = diloco("doctor", "topology.devices=2", "--json", cwd=tmp_path, XDG_STATE_HOME=str(tmp_path / "state"))
    measures = {each["measure"] for each in json.loads(result.stdout)["readings"] if each["value"] > 0}
    assert measures == {"matrix products", "memory", "memory speed", "all-reduce", "write", "read"}
    assert [path.name for path in tmp_path.iterdir()] == ["state"]

    (file,) = tmp_path.glob("state/diloco/baselines/*")
    baseline = json.loads(file.read_text())
    baseline["readings"]["cpu:0: matrix products"] *= 1000
    file.write_text(content := json.dumps(baseline))
    without_its_data = "data=chat", "train.epochs=2"  # a machine is checked before the run's budget can be known
    result = diloco("doctor", *without_its_data, "--quick", XDG_STATE_HOME=str(tmp_path / "state"))
    assert (result.returncode, file.read_text()) == (1, content)
    assert "cpu:0: matrix products is at" in result.stdout


def test_a_device_is_held_against_its_peers_without_itself():
    def flagged(*values):
        readings = [Reading(f"gpu:{n}", "matrix products", value, "TFLOP/s") for n, value in enumerate(values)]
        return [flag.partition(": ")[0] for flag in flags(readings, {})]

    assert [flagged(600, 400), flagged(600, 500, 610), flagged(1)] == [["gpu:1"], [], []]
