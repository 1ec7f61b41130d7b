import json
import statistics
from collections import Counter
from unittest import mock

import pytest

from diloco_cli.launch.simulation import simulate
from diloco_cli.plan.planner import Planner
from diloco_cli.protocol.coordinator.coordinator import Coordinator
from diloco_cli.simulate.protocol_level import ProtocolSimulation
from support import paper
from support.command import diloco
from support.specs import make_spec

HOUR = "simulate.hours=1", "simulate.step_seconds=3"
CALM = *HOUR, "simulate.chip_mtbf_days=null", "simulate.restart_seconds=30"


def simulated(*overrides):
    return simulate(make_spec(*overrides))


@pytest.mark.slow
def test_the_published_table_is_met_over_two_days():
    errors = [error for key in paper.PUBLISHED for error in paper.errors(key, paper.row(*key, hours=48))]
    assert (len(errors), statistics.mean(errors) <= 2.5, max(errors) <= 6) == (30, True, True)


def test_the_command_sweeps_and_one_island_is_its_own_baseline():
    cell = "+experiment=paper_goodput", "simulate.hours=48", "simulate.islands=1"
    elastic, plain = json.loads(diloco("simulate", "-m", *cell, "simulate.elastic=true,false", "--json").stdout)
    assert plain["overrides"] == ["simulate.elastic=False"]
    assert (elastic["goodput"], plain["goodput"]) == pytest.approx((0.58, 0.27), abs=0.06)
    assert elastic["goodput"] == pytest.approx(plain["elastic_data_parallel"]["goodput"])
    assert plain["goodput"] == pytest.approx(elastic["data_parallel"]["goodput"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        ("+experiment=paper_goodput", "simulate.chips=2400000", "simulate.islands=4"),
        ("simulate.chips=150000", "simulate.slice_chips=64", "simulate.restart_seconds=40"),
        (*CALM, "simulate.preempt_hours=0.5", "simulate.absent_seconds=100", "failure.standby=1"),
        (*CALM, "method=streaming", "simulate.straggle_hours=1", "simulate.straggle_seconds=200"),
    ],
    ids=["paper", "restarts", "standby", "blocking stragglers"],
)
def test_the_fast_path_agrees_with_the_protocol_over_an_hour(overrides):
    fast, full = (simulated(*HOUR, *overrides, f"simulate.detail={each}") for each in ("membership", "protocol"))
    assert fast.goodput < 0.985
    assert fast.goodput == pytest.approx(full.goodput, abs=0.01)
    assert fast.uptime == pytest.approx(full.uptime, abs=0.01)


@pytest.mark.slow
def test_it_follows_its_seed():
    first, again, other = (
        simulated(
            "chaos=storm", "simulate.step_seconds=0.2", "train.steps=300", "simulate.restart_seconds=5", f"seed={n}"
        )
        for n in (1, 1, 2)
    )
    assert first == again != other
    assert (first.detail, first.failure) == ("protocol", None)


def test_a_standby_a_wider_link_and_more_islands_each_help():
    spot = "+experiment=gemma12b", "dry_run=true", "simulate.preempt_hours=20"
    assert simulated(*spot, "failure.standby=1").goodput > simulated(*spot).goodput + 0.005
    narrow = simulated(*spot, "method=streaming", "topology.pools.west.link_gbps=0.2")
    assert narrow.seconds_to_finish > 2 * simulated(*spot, "method=streaming").seconds_to_finish
    assert simulated(*spot).uptime > simulated(*spot, "simulate.islands=1").uptime


def test_a_long_round_trip_costs_work_only_under_a_fixed_overlap():
    job = "topology.count=3", "topology.link_rtt_ms=300", "simulate.step_seconds=0.1", "train.steps=150"
    followed, fixed = simulated(*job), simulated(*job, "method.overlap=2")
    assert (followed.kept_share > 0.99, followed.islands_per_round > 2.95, fixed.kept_share < 0.7) == (True,) * 3


@pytest.mark.parametrize("detail", ["membership", pytest.param("protocol", marks=pytest.mark.slow)])
def test_too_few_streams_for_the_round_trip_stretch_the_period(detail):
    def rounds(streams):
        far = "topology.pools.west.rtt_ms=1600", f"network.streams={streams}", f"simulate.detail={detail}"
        return simulated("+experiment=gemma12b", "dry_run=true", "simulate.hours=0.2", *far).bytes_down

    assert rounds(1) / rounds("auto") == pytest.approx(0.8 * 0.224 / 0.638, rel=0.3)


def test_many_islands_fare_the_same_in_batches_and_take_far_fewer_turns(monkeypatch):
    def simulated_with_turns():
        job = "topology.count=24", "train.steps=40", "simulate.step_seconds=1", "simulate.restart_seconds=3"
        with mock.patch.object(Coordinator, "handle", autospec=True, side_effect=Coordinator.handle) as handle:
            return simulated(*job, "chaos.faults=[{kind:kill,target:syncer,at_step:20}]"), handle.call_count

    batched, few_turns = simulated_with_turns()
    monkeypatch.setattr("diloco_cli.simulate.syncer._MOST_ISLANDS_UNBATCHED", 24)
    exact, turns = simulated_with_turns()
    assert (batched.failure, batched.interruptions, few_turns < turns / 3) == (None, 1, True)
    assert batched.goodput == pytest.approx(exact.goodput, abs=0.02)


def test_a_run_that_would_fail_says_why():
    result = simulated(*CALM, "failure=strict", "simulate.preempt_hours=0.1")
    assert (result.seconds_to_finish, "failure.on_fault is stop" in result.failure) == (None, True)


def test_the_plans_goodput_follows_from_its_own_recovery_times():
    def lost(*overrides):
        return 1 - Planner(make_spec("+experiment=gemma12b", "dry_run=true", *overrides)).plan().goodput

    failures_per_second = 64 / (365 * 86400)
    assert lost("plan.start_seconds=3840") - lost() == pytest.approx(3600 * failures_per_second, rel=0.1)
    assert lost("simulate.chip_mtbf_days=null") == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("method", ["decoupled", "streaming", "diloco"])
def test_a_tape_has_no_gap_whatever_is_saved_or_lost(method):
    job = f"method={method}", "chaos=storm", "train.steps=150", "checkpoint.every_seconds=0", "method.period=6"
    scenario = Planner(make_spec(*job, "simulate.step_seconds=0.5", "simulate.restart_seconds=3")).scenario()
    taped, parts = Counter(), []

    def note(event, fields):
        if event == "journal":
            incarnation = fields["island"], fields["life"]
            assert fields["first"] <= taped[incarnation]
            taped[incarnation] = max(taped[incarnation], fields["first"] + len(fields["entries"]))
        elif event == "round":
            parts.extend(taped[island, origin.incarnation] >= origin.entries for island, origin in fields["parts"])

    assert ProtocolSimulation(scenario, note).run().failure is None
    assert set(parts) == {True}


@pytest.mark.slow
def test_both_levels_know_that_a_crash_costs_less_with_saved_anchors():
    crashes = (
        "+experiment=gemma12b",
        "dry_run=true",
        "simulate.hours=1",
        "simulate.chip_mtbf_days=null",
        "simulate.crash_hours=0.5",
    )
    goodput = {
        (detail, folder): simulated(*crashes, f"simulate.detail={detail}", f"checkpoint.anchors_dir={folder}").goodput
        for detail in ("protocol", "membership")
        for folder in ("auto", "null")
    }
    for folder in "auto", "null":
        assert goodput["protocol", folder] == pytest.approx(goodput["membership", folder], abs=0.015)
    assert goodput["protocol", "auto"] > goodput["protocol", "null"] + 0.02
