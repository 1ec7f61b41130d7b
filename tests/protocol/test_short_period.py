"""The period of one step that `auto` gives a short run, on links and islands that it was not told about."""

import itertools
import statistics

import pytest

from support.specs import make_spec
from support.world import Island, World


def world_of(*overrides):
    job = "train.steps=300", "train.batch_size=2", "failure.stragglers.action=report"
    world = World(make_spec(*job, *overrides))
    assert (world.settings.method.period, world.settings.method.fragments) == (1, 1)
    return world


def rounds_between(world, start, end):
    return [round for round in world.recorded("round") if start < round["time"] <= end]


def longest_step(island, until):
    return max(late - early for early, late in itertools.pairwise(island.step_times) if late < until)


def test_equal_islands_are_merged_after_nearly_every_step():
    world = world_of()
    world.add_islands(1, 1, 1, 1)
    rounds = rounds_between(world.run(), 20, 280)
    assert statistics.mean(len(round["islands"]) for round in rounds) == 4
    assert len(rounds) > 0.8 * 260


@pytest.mark.parametrize(
    "handicap", [{"step_seconds": 1.5}, {"step_seconds": 3}, {"step_seconds": 7}, {"latency": 1.5}], ids=str
)
def test_the_period_stretches_for_a_slow_island_or_link_and_nobody_waits(handicap):
    world = world_of()
    fast = world.add_islands(1, 1, 1)
    slow = Island(world, "island-3", **handicap)
    rounds = rounds_between(world.run(), 30, 280)
    assert sum(slow.name in round["islands"] for round in rounds) > 0.95 * len(rounds) > 15
    assert all(longest_step(island, until=280) < 1.06 for island in fast)
    world.check_the_budget_is_kept()


def test_a_frozen_island_holds_nobody_up():
    world = world_of()
    victim, *survivors = world.add_islands(1, 1, 1, 1)
    world.at(50, setattr, victim, "frozen_until", 65)
    assert len(rounds_between(world.run(), 50, 65)) >= 5
    assert all(longest_step(island, until=280) < 1.06 for island in survivors)


def test_islands_train_through_a_long_outage_of_the_syncer():
    world = world_of()
    islands = world.add_islands(1, 1, 1, 1)
    world.at(20, world.kill_syncer)
    world.at(200, world.start_syncer)
    assert world.run().end.state == "finished"
    assert all(longest_step(island, until=250) < 1.06 for island in islands)


@pytest.mark.parametrize("moment", [40, 41, 42, 43])
def test_a_slow_island_that_has_missed_a_round_gets_back_into_them(moment):
    world = world_of()
    islands = [*world.add_islands(1, 1, 1, latency=0.13), Island(world, "island-3", step_seconds=3, latency=0.13)]
    for island in islands:
        island.payload_seconds = 0.9
    world.at(moment, setattr, islands[3], "frozen_until", moment + 6)
    missed = [round for round in rounds_between(world.run(until=120), moment, 120) if len(round["islands"]) < 4]
    assert 0 < len(missed) <= 3
