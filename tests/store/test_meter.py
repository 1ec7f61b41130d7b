"""What a run has cost, and for how long it has lasted."""

import json

import pytest

from diloco_cli.plan.planner import Planner
from diloco_cli.store.history.digest import read_progress
from support.command import in_process, result_of
from support.made_up import MadeUpRun
from support.specs import make_spec

# By the second: 1 for each of two near islands, 2 for the far one, and 0.5 for the syncer.
POOLS = (
    "near: {count: 2, accelerator: cpu-1, region: a, price_per_hour: 3600, egress_price_per_gb: 9}",
    "far: {count: 1, accelerator: cpu-1, region: b, price_per_hour: 7200, egress_price_per_gb: 0.1}",
)
PRICED = "topology=fleet", f"+topology.pools={{{', '.join(POOLS)}}}", "topology.syncer_price_per_hour=1800"


def spent(run):
    progress = read_progress(run.save(), run.spec)
    hours, cost = progress.meter.reading(progress.latest)
    return pytest.approx(3600 * hours), cost and pytest.approx(cost)


def test_machines_are_paid_for_from_the_launch_until_they_leave_and_traffic_between_regions(tmp_path):
    run = MadeUpRun(tmp_path, *PRICED, "topology.syncer_egress_price_per_gb=0.01")
    run.train(10)
    assert spent(run) == (20, 20 * 4.5)
    run.kill("island-1", restart_in=1)
    run.record("traffic", island="island-2", bytes_up=2e10, bytes_down=1e11)
    run.record("island_left", island="island-2", is_retired=True)
    run.record("island_started", island="island-2", pids=[], price=[7200, 0, 0])
    run.train(10, ["island-0"])
    assert spent(run) == (30, 20 * 4.5 + 2 + 1 + 10 * 2.5)
    progress = read_progress(run, run.spec)
    assert (progress.active_slots, progress.devices, progress.islands["island-2"].state) == (2, 2, "left")


@pytest.mark.parametrize("ends", [True, False])
def test_a_resume_adds_to_the_totals_at_its_own_prices_without_the_time_in_between(tmp_path, ends):
    run = MadeUpRun(tmp_path, *PRICED)
    if ends:
        run.record("run_end", state="stopped", reason="as the test says")
    run.now += 86400
    run.spec = run.spec.with_pool_values("far", price_per_hour=0)
    run.launch()
    run.train(10)
    assert spent(run) == (20, 10 * 4.5 + 10 * 2.5)


def test_an_island_in_a_queue_is_free_and_a_new_syncers_clock_adds_at_most_a_start_up(tmp_path):
    run = MadeUpRun(tmp_path, *PRICED, "platform=slurm", "failure.startup_seconds=100")
    run.recorded = [event for event in run.recorded if event.get("island") != "island-2"]
    assert spent(run) == (10, 10 * 2.5)
    run.now += 5 * 3600
    run.record("syncer_started", pid=None, epoch=2, address=None)
    assert spent(run) == (110, 110 * 2.5)


def test_a_run_without_prices_has_hours_and_no_cost(tmp_path):
    assert spent(MadeUpRun(tmp_path)) == (10, None)


def test_a_digest_of_an_earlier_format_is_made_again(tmp_path):
    run = MadeUpRun(tmp_path)
    (run.digests / "progress.json").write(json.dumps({"format": 1, "offsets": {}, "state": {}}).encode())
    assert spent(run) == (10, None)


@pytest.mark.parametrize(
    ("overrides", "way_out"),
    [((), "Use a topology with pools"), (("topology=two_v5e",), ".price_per_hour, or use train.max_hours")],
)
def test_a_cap_on_the_cost_is_refused_without_prices(overrides, way_out):
    result = in_process("plan", *overrides, "train.max_cost=5")
    assert (result.returncode, way_out in result.stderr) == (2, True), result.stderr


def test_status_has_the_figures_of_the_run_and_of_each_island(tmp_path):
    run = MadeUpRun(tmp_path, *PRICED, "train.tokens=1000")
    run.train(20, busy=0.5)
    run.record("traffic", island="island-2", bytes_up=0, bytes_down=0, gbps=0.4, round_trip_seconds=0.08)
    run.record("faulty_island", island="island-2", action="reset", reason="its loss rises")
    report = result_of("status", run.save("stopped").path)
    last_losses = [1 + 4 / step**0.5 for step in range(16, 21)]
    assert (report["cost"], report["loss"]) == pytest.approx((30 * 4.5, sum(last_losses) / 5))
    assert (report["tokens_per_second"], report["eta_seconds"], report["eval_loss"]) == (0, None, None)
    expected = {"link_gbps": 0.4, "round_trip_seconds": 0.08, "faulty": "its loss rises", "times_faulty": 1}
    assert expected.items() <= report["islands"][2].items()
    assert "cost 135.00 so far" in in_process("status", run.path).stdout


@pytest.mark.parametrize(
    ("cap", "is_reached"), [("max_cost=1", True), ("max_hours=1e-4", True), ("max_hours=9", False)]
)
def test_the_plan_warns_of_a_cap_that_comes_before_the_budget(cap, is_reached):
    warnings = Planner(make_spec(*PRICED, f"train.{cap}")).plan().warnings
    assert any("stop short of its budget" in warning for warning in warnings) == is_reached
