"""How rounds behave under `decoupled`, in virtual time: one step of a usual island takes a second."""

import itertools
import statistics

import pytest

from diloco_cli.protocol.actions import Stop
from support.specs import long_period_spec
from support.world import Island, World


def world_of(*overrides, steps=120, **settings):
    """Slow islands are left alone here: test_escalation.py has what is done about them."""
    job = f"train.steps={steps}", "train.batch_size=2", "failure.stragglers.action=report"
    return World(long_period_spec(*job, *overrides), **settings)


def staggered(world, *step_seconds, **settings):
    """Islands whose step boundaries are spread over a step."""
    islands = world.add_islands(*step_seconds, **settings)
    world.run(until=3)
    for index, island in enumerate(islands):
        island.frozen_until = 4 + index / len(islands)
    return islands


def islands_per_round(world):
    return statistics.mean(len(round["islands"]) for round in world.recorded("round"))


def longest_pause(island, start=6):
    return max(b - a for a, b in itertools.pairwise(time for time in island.step_times if time > start))


@pytest.mark.parametrize(("period", "fragments"), [(24, 24), (24, 6), (6, 24), (24, 1), (10, 7)])
def test_a_round_opens_every_h_over_p_steps_and_merges_everyone(period, fragments):
    world = world_of(f"method.period={period}", f"method.fragments={fragments}")
    staggered(world)
    rounds = world.run().recorded("round")
    assert len(rounds) - fragments == pytest.approx(120 * fragments / period, rel=0.05, abs=1)
    assert [round["fragment"] for round in rounds] == [round["round"] % fragments for round in rounds]
    assert islands_per_round(world) > 3.9


def test_without_the_grace_window_a_round_merges_little_more_than_its_quorum():
    world = world_of("method.grace=0")
    staggered(world)
    assert islands_per_round(world.run()) < 2


@pytest.mark.parametrize("overlap", [0, 1, 4])
def test_every_overlap_merges_everyone(overlap):
    world = world_of(f"method.overlap={overlap}")
    staggered(world)
    assert islands_per_round(world.run()) > 3.8


def test_a_round_waits_for_its_quorum():
    world = world_of("method.grace=0", "failure.quorum=3")
    staggered(world)
    assert min(len(round["islands"]) for round in world.run().recorded("round")) == 3


def test_the_pace_is_that_of_the_kth_fastest_island():
    world = world_of("failure.quorum=2", "topology.count=3", steps=2000)
    world.add_islands(1, 2, 4)
    assert len(world.run(until=400).recorded("round")) == pytest.approx(200, rel=0.05)


@pytest.mark.parametrize("handicap", [{"step_seconds": 3}, {"step_seconds": 7}, {"latency": 1.5}])
def test_a_slow_island_is_merged_into_every_fragment_and_holds_nobody_up(handicap):
    world = world_of(steps=240)
    fast = world.add_islands(1, 1, 1)
    slow = Island(world, "island-3", **handicap)
    rounds = world.run().recorded("round")[48:-24]
    with_slow = [round for round in rounds if slow.name in round["islands"]]
    assert len(with_slow) > 0.9 * len(rounds)
    assert {round["fragment"] for round in with_slow} == set(range(24))
    assert all(len(round["islands"]) >= 3 for round in rounds)
    assert all(longest_pause(island) < 1.06 for island in fast)


def test_fast_islands_take_more_data_and_no_sequence_is_used_twice():
    world = world_of("topology.count=2")
    fast, slow = world.add_islands(1, 3)
    world.run()
    assert len(fast.trace) == pytest.approx(3 * len(slow.trace), rel=0.05)
    assert sorted(world.trained.elements()) == list(range(2 * 120 * 2))


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_survivors_neither_pause_nor_miss_rounds(fault):
    world = world_of()
    victim, *survivors = staggered(world)
    world.at(50, victim.kill if fault == "kill" else lambda: setattr(victim, "frozen_until", 65))
    world.run()
    during = [round for round in world.recorded("round") if 50 < round["time"] <= 65]
    assert len(during) >= 14
    assert all({island.name for island in survivors} <= set(round["islands"]) for round in during)
    assert all(longest_pause(island) < 1.06 for island in survivors)
    assert world.end.state == "finished"


def test_weights_are_tokens_times_tokens_per_step():
    world = world_of("topology.count=2")
    Island(world, "island-0", batch_size=1)
    Island(world, "island-1", batch_size=3, step_seconds=2)
    both = [round for round in world.run().recorded("round") if len(round["islands"]) == 2]
    assert len(both) > 100
    for round in both:
        (first, second), (first_steps, second_steps) = round["weights"], round["steps"]
        assert second / first == pytest.approx(9 * second_steps / first_steps)


def test_slow_merges_stretch_the_period_and_no_backlog_follows():
    world = world_of(steps=240, merge_seconds=3)
    islands = world.add_islands()
    world.at(150, setattr, world, "merge_seconds", 0.01)
    times = [round["time"] for round in world.run().recorded("round")]
    assert sum(time < 150 for time in times) == pytest.approx(50, abs=2)
    assert sum(150 < time < 200 for time in times) == pytest.approx(50, abs=4)
    assert all(longest_pause(island) < 1.06 for island in islands)


def test_an_island_waits_at_the_bound_on_unsynced_steps_and_says_so():
    world = world_of("failure.max_unsynced_periods=2", merge_seconds=200)
    island, *_ = world.add_islands()
    world.run(until=150)
    assert len(island.trace) == 48
    assert "an update, after 48 steps without one" in island.waits
    assert len(world.run(until=210).islands[island.name].trace) > 48


@pytest.mark.parametrize("steps", [1, 5, 37, 100])
def test_the_last_steps_are_merged_into_every_fragment(steps):
    world = world_of(steps=steps)
    islands = world.add_islands(1, 1, 1.3, 3)
    world.run()
    assert world.end.state == "finished"
    assert world.coordinator.ledger.tokens == world.settings.budget
    last_cycle = [round for round in world.recorded("round") if "island-0" in round["islands"]][-24:]
    assert sorted(round["fragment"] for round in last_cycle) == list(range(24))
    assert last_cycle[0]["time"] > islands[0].step_times[-1]
    for island in islands:
        assert island.anchors == world.model
        assert island.changes == [0] * 24
        assert not island.exit.failed


def test_the_schedule_follows_the_whole_runs_tokens():
    world = world_of(steps=240)
    fast, *_, slow = world.add_islands(1, 1, 1, 3)
    world.run()
    for island in (fast, slow):
        shares = [time / fast.step_times[-1] for time in island.step_times]
        assert [step.progress for step in island.trace] == pytest.approx(shares, abs=0.02)


def test_islands_start_together_but_not_later_than_the_gathering_time():
    world = world_of("topology.count=3", "failure.gather_seconds=10")
    early = Island(world, "island-0")
    world.at(4, Island, world, "island-1")
    world.at(50, Island, world, "island-2")
    joined = {event["island"]: event["time"] for event in world.run().recorded("island_joined")}
    assert joined == pytest.approx({"island-0": 10, "island-1": 10, "island-2": 50}, abs=1)
    assert early.anchors == world.islands["island-2"].anchors


def test_no_island_starts_before_there_is_a_quorum():
    world = world_of("topology.count=3", "failure.gather_seconds=10", "failure.quorum=2")
    Island(world, "island-0")
    world.at(40, Island, world, "island-1")
    world.at(60, Island, world, "island-2")
    joined = {event["island"]: event["time"] for event in world.run().recorded("island_joined")}
    assert joined == pytest.approx({"island-0": 40, "island-1": 40, "island-2": 60}, abs=1)


def test_a_stop_ends_every_island():
    world = world_of()
    islands = world.add_islands()
    world.at(30, world.tell_syncer, Stop("stopped", "asked to"))
    assert world.run().end.state == "stopped"
    assert all(island.exit and len(island.trace) <= 32 for island in islands)


def test_evaluations_are_evenly_spaced_and_end_with_the_final_model():
    world = world_of("eval.count=4")
    world.add_islands()
    evaluations = world.run().recorded("eval")
    assert [each["tokens"] / world.settings.budget for each in evaluations] == pytest.approx(
        [0.25, 0.5, 0.75, 1], abs=0.01
    )
    assert [each["final"] for each in evaluations] == [False, False, False, True]
    assert world.evaluated == (world.model, set())
