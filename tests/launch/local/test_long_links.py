"""Real runs over shaped links."""

import pytest

from support.command import QUICK, Background, diloco, events, summary

FAR = (
    *(each for each in QUICK if not each.startswith("method.")),
    *("topology.link_rtt_ms=400", "train.min_step_seconds=0.1"),
)


@pytest.mark.slow
def test_a_run_over_long_links_keeps_its_work_and_is_replayed(tmp_path):
    striped = "compression=none", "method.fragments=8", "network.streams=2", "topology.link_mbps=20"
    with Background.train(tmp_path / "run", *FAR, *striped, "train.steps=100") as run:
        assert run.wait() == 0, run.output
    assert summary(run.directory)["kept_share"] > 0.85
    assert "rounds follow the links" in run.output
    assert '"event":"schedule"' in "".join(file.read_text() for file in run.directory.glob("tape/*"))
    for link in (each for each in events(run.directory, "traffic") if each["round_trip_seconds"]):
        assert link["round_trip_seconds"] >= 0.4
    assert max(each["streams"] for each in events(run.directory, "traffic")) == 2
    assert diloco("replay", run.directory).returncode == 0
    assert summary(run.directory / "replay")["model_hash"] == summary(run.directory)["model_hash"]
