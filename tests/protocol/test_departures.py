"""An island is taken out of a live run."""

import itertools
import random

import pytest

from diloco_cli.protocol.actions import Leave
from support.sharded_world import ShardedWorld
from support.specs import long_period_spec
from support.world import Island, World


def world_of(*overrides, seed=0, kind=World):
    shape = "train.steps=150", "train.batch_size=2", "topology.count=3", "method.period=6"
    fragments = () if "method=diloco" in overrides else ("method.fragments=3",)
    return kind(long_period_spec(*shape, *fragments, *overrides), seed)


def ask(world, island, at):
    world.at(at, lambda: world.tell_syncer(Leave(f"{island}.{at}", island)))


def longest_gap(island, start, end):
    return max(after - before for before, after in itertools.pairwise(island.step_times) if start <= after <= end)


@pytest.mark.parametrize("method", ["decoupled", "streaming", "diloco"])
@pytest.mark.parametrize("kind", [World, ShardedWorld])
def test_its_last_steps_are_merged_and_nobody_waits(method, kind):
    for seed in range(3):
        moment = random.Random(seed).uniform(20, 40)
        calm, world = (world_of(f"method={method}", seed=seed, kind=kind) for _ in range(2))
        undisturbed = calm.add_islands()[0]
        stayer, _, leaver = world.add_islands()
        ask(world, leaver.name, moment)
        calm.run(until=70)
        assert world.run().end.state == "finished"

        (left,) = world.recorded("island_left")
        assert moment < left["time"] < moment + 2.5 * world.settings.method.period
        assert [answer.refusal for answer in world.answers] == [None]
        assert (leaver.exit.failed, leaver.exit.reason) == (False, "it has left the run")
        assert leaver.step_times[-1] < moment + 1.2
        assert not world.recorded("island_lost") + world.recorded("recount")
        assert max(world.trained.values()) == 1
        its_sequences = [position for step in leaver.trace for position in step.positions]
        overwritten = method == "streaming"  # the steps of an overlap, by design
        fragments = world.settings.method.fragments - overwritten
        assert min(world.in_model[position] for position in its_sequences) >= fragments
        world.check_the_budget_is_kept()
        assert longest_gap(stayer, moment, 70) < longest_gap(undisturbed, 10, 70) + 0.3


def test_of_two_requests_at_once_the_one_below_the_quorum_is_refused():
    world = world_of("failure.quorum=2")
    world.add_islands()
    ask(world, "island-0", 20), ask(world, "island-1", 20), ask(world, "island-0", 60)
    assert world.run().end.state == "finished"
    assert [(answer.id, answer.refusal) for answer in world.answers] == [
        ("island-1.20", "the run has 1 without it, and needs failure.quorum=2 islands"),
        ("island-0.20", None),
        ("island-0.60", None),
    ]
    assert [event["island"] for event in world.recorded("island_left")] == ["island-0"]


@pytest.mark.parametrize(("policy", "successors"), [("failure.standby=1", ["island-3"]), ("failure.on_fault=stop", [])])
def test_it_is_no_fault_and_a_standby_takes_its_place(policy, successors):
    world = world_of(policy)
    world.add_islands()
    ask(world, "island-1", 20)
    assert world.run().end.state == "finished"
    assert world.recorded("round")[-1]["islands"] == ["island-0", "island-2", *successors]


def test_it_stays_out_if_it_is_started_again_also_under_a_new_syncer():
    world = world_of()
    world.add_islands()
    ask(world, "island-2", 20)
    world.run(until=50)
    again = Island(world, "island-2")
    world.run(until=55).kill_syncer()
    world.start_syncer()
    world.tell_syncer(Leave("island-2.20", "island-2", is_granted=True))
    once_more = Island(world, "island-2")
    assert world.run().end.state == "finished"
    assert [(life.exit.reason, life.trace) for life in (again, once_more)] == [("it has left the run", [])] * 2
    assert len(world.recorded("island_left")) == 1


@pytest.mark.parametrize("fault", ["killed before", "killed meanwhile", "frozen", "near the end"])
@pytest.mark.parametrize("method", ["decoupled", "streaming"])
def test_an_island_that_cannot_finish_is_let_go_and_no_data_is_skipped(method, fault):
    world = world_of(f"method={method}", "failure.heartbeat_seconds=40")
    leaver = world.add_islands()[2]
    if fault == "frozen":
        world.at(29, setattr, leaver, "frozen_until", 100)
    elif fault != "near the end":
        world.at(25 if fault == "killed before" else 31, leaver.kill)
    ask(world, leaver.name, 147 if fault == "near the end" else 30)
    assert world.run().end.state == "finished"
    assert [answer.refusal for answer in world.answers] == [None]
    world.check_the_budget_is_kept()


@pytest.mark.parametrize("asks", [False, True])
def test_a_synchronous_run_does_not_hold_ready_islands_for_one_in_the_queue(asks):
    world = world_of("method=streaming", "platform=manual", "failure.startup_seconds=100")
    world.at(1000, world.add_islands, 1, 1)
    if asks:
        ask(world, "island-2", 1010)
    assert world.run().end.state == "finished"
    (began,) = world.recorded("training_began")
    assert began["time"] == pytest.approx(1010 if asks else 1100, abs=2)
    assert [event["island"] for event in world.recorded("island_lost")] == ([] if asks else ["island-2"])


def test_a_new_syncer_goes_on_with_a_departure_and_counts_no_dead_island_for_the_quorum():
    world = world_of()
    dead, _, leaver = world.add_islands()
    world.at(10, dead.kill)
    world.run(until=30).kill_syncer()
    world.start_syncer()
    world.tell_syncer(Leave("first", leaver.name), Leave("second", "island-1"))
    assert world.run().end.state == "finished"
    assert [(answer.id, bool(answer.refusal)) for answer in world.answers] == [("second", True), ("first", False)]
    assert min(world.in_model[position] for position in leaver.trace[-1].positions) == 3
