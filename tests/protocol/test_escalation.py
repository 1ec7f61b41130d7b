"""What is done about a straggler, in virtual time: one step of a usual island takes a second."""

import random

import pytest

from support.specs import OWN_DEVICES, long_period_spec
from support.world import Island, World


def straggling(*overrides, slowdown=3, steps=320, **settings):
    """island-0 is slow from second 50 on."""
    job = f"train.steps={steps}", "train.batch_size=4", "failure.stragglers.escalate_seconds=40", OWN_DEVICES
    world = World(long_period_spec(*job, *overrides))
    islands = world.add_islands(batch_size=4, **settings)
    world.run(until=50)
    islands[0].step_seconds = slowdown
    return world, islands


def actions(world):
    return [event["action"] for event in world.recorded("straggler")]


def rate(island, start, end):
    return sum(start < time <= end for time in island.step_times) / (end - start)


def test_a_lasting_straggler_climbs_every_level_and_the_run_goes_on():
    world, (slow, *others) = straggling()
    world.run(until=180)
    assert actions(world) == ["report", "exclude", "reassign"]
    ledger, named = world.coordinator.ledger, world.coordinator.membership.named
    steps_in_hand = [len(ledger.leased_to(named(island.name))) // 4 for island in (slow, others[0])]
    assert steps_in_hand[0] <= 32 < 100 < steps_in_hand[1]
    world.run(until=230)
    assert (actions(world)[3:], slow.exit.blamed) == (["replace"], "")
    Island(world, slow.name, batch_size=4)
    assert world.run().end.state == "finished"
    assert [event["lost"] for event in world.recorded("recovery")] == [slow.name]
    assert min(rate(each, 50, 250) for each in others) > 0.99


def test_the_budget_of_replacements_outlasts_a_syncer():
    settings = "max_replacements=1", "cooldown_seconds=0", "escalate_seconds=10"
    world, _ = straggling(*(f"failure.stragglers.{each}" for each in settings))
    world.run(until=150).kill_syncer()
    world.start_syncer()
    Island(world, "island-0", step_seconds=3, batch_size=4)
    assert actions(world.run()) == ["report", "exclude", "reassign", "replace", "report", "exclude", "reassign"]


def test_all_of_it_is_undone_when_it_recovers():
    world, (slow, *_) = straggling("failure.stragglers.action=reassign")
    world.run(until=250)
    slow.step_seconds = 1
    world.run(until=300)
    member = world.coordinator.membership.named(slow.name)
    assert actions(world) == ["report", "exclude", "reassign", "recover"]
    assert not (member.excluded or member.on_short_lease)


def test_a_standby_takes_its_slot_and_its_data():
    world, (slow, *_, spare) = straggling("failure.standby=1", "failure.stragglers.action=reassign")
    world.run(until=300)
    assert (rate(slow, 200, 300), rate(spare, 200, 300)) == (0, pytest.approx(1, abs=0.02))
    assert world.recorded("recovery")[0]["by"] == spare.name
    assert world.run().end.state == "finished"


def test_the_run_is_never_taken_below_its_quorum():
    world, _ = straggling("failure.quorum=4", steps=200)
    assert actions(world.run()) == ["report"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "expected"), [("max_replacements=1", 1), ("cooldown_seconds=500", 2), ("cooldown_seconds=0", 5)]
)
def test_replacements_have_a_budget_and_a_cool_down(setting, expected):
    world, _ = straggling(
        f"failure.stragglers.{setting}", "failure.stragglers.escalate_seconds=10", "topology.count=2", steps=900
    )
    for second in range(60, 900, 10):
        if not world.run(until=second).islands["island-0"].alive:
            Island(world, "island-0", 3, batch_size=4)
    assert actions(world).count("replace") == expected


@pytest.mark.parametrize("method", ["streaming", "diloco"])
def test_under_a_synchronous_method_the_others_are_freed_and_it_then_keeps_pace_with_fewer_microbatches(method):
    escalation = "failure.stragglers.action=reassign", "failure.stragglers.escalate_seconds=100"
    world, (slow, other, *_) = straggling(f"method={method}", *escalation, slowdown=1.9, steps=500, parts=4)
    world.run(until=420)
    reported, excluded, reassigned = (event["time"] for event in world.recorded("straggler"))
    assert rate(other, reported, excluded) < 0.65
    assert rate(other, excluded + 25, reassigned) > 0.94 < rate(other, reassigned + 25, 420)
    assert (len(slow.trace[-1].positions), slow.name in world.recorded("round")[-1]["islands"]) == (2, True)
    slow.step_seconds = 1
    assert world.run().end.state == "finished"
    assert (actions(world)[-1], len(slow.trace[-1].positions)) == ("recover", 4)


def test_by_default_a_synchronous_run_only_reports_and_so_still_repeats():
    world, _ = straggling("method=streaming", steps=150)
    assert actions(world.run()) == ["report"]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["decoupled", "streaming", "diloco"])
def test_whatever_the_escalation_does_the_invariants_hold_and_the_run_finishes(method):
    seen = set()
    for seed in range(10):
        rng = random.Random(seed)
        settings = f"method={method}", "method.period=6", "train.steps=150", "train.batch_size=4", "data.block_size=5"
        spec = long_period_spec(*settings, "failure.stragglers.action=replace", "failure.stragglers.escalate_seconds=8")
        spec = spec.with_values("failure", quorum=rng.randint(1, 3), standby=rng.randint(0, 1))
        world, parts = (
            World(spec.with_values("checkpoint", every_seconds=rng.choice([0, 20])), seed),
            rng.choice([1, 4]),
        )
        world.add_islands(batch_size=4, parts=parts)
        for second in range(10, 2000, 10):
            if world.run(until=second).end:
                break
            island = rng.choice(list(world.islands.values()))
            island.step_seconds = rng.choice([1, 1, 2, 5])
            if rng.random() < 0.1:
                world.sever(island.connection)
            for gone in [each for each in world.islands.values() if not each.alive]:
                Island(world, gone.name, batch_size=4, parts=parts)
        assert world.end and world.end.state == "finished", seed
        world.check_the_budget_is_kept()
        seen.update(actions(world))
    assert seen == {"report", "exclude", "reassign", "replace", "recover"}
