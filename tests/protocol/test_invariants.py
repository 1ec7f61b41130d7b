"""Random fleets under random faults. The world asserts the invariants as it goes."""

import functools
import random

import pytest

from diloco_cli.protocol.actions import Leave
from support.sharded_world import ShardedWorld
from support.specs import long_period_spec
from support.world import Island, Weather, World

STORM_SECONDS = 60


def random_spec(rng, method):
    spec = long_period_spec(
        f"method={method}", "data.block_size=5", "failure.heartbeat_seconds=8", "failure.max_resets=99"
    )
    count, period = rng.randint(1, 4), rng.choice([1, 2, 3, 6])
    shape = {"period": period}
    if method != "diloco":
        shape |= {"fragments": rng.choice([1, 3, 6, 8]), "overlap": rng.randrange(min(period, 4))}
    if method == "decoupled":
        shape["overlap"] = rng.choice([shape["overlap"], "auto"])
    return (
        spec.with_values("method", **shape)
        .with_values("topology", count=count)
        .with_values("failure", quorum=rng.randint(1, count), max_unsynced_periods=rng.choice([2, 4]))
        .with_values("failure", standby=rng.choice([0, 0, 1]))
        .with_values("checkpoint", every_seconds=rng.choice([0, 5, 1000]))
        .with_values("train", steps=rng.randint(1, 70), batch_size=2)
    )


def injection(world, rng):
    island = rng.choice(list(world.islands.values()))
    match rng.choice(["kill", "freeze", "sever", "poison", "flip", "syncer", "everything", *["shard"] * 3]):
        case "shard" if isinstance(world, ShardedWorld) and world.shards[index := rng.randrange(3)] and not world.end:
            world.kill_shard(index)
            world.after(rng.uniform(0, 5), world.start_shard, index)
        case "kill" if island.alive:
            island.kill()
            restart = functools.partial(Island, in_place=rng.random() < 0.7, read_seconds=rng.choice([None, 0.1, 9]))
            world.after(rng.uniform(0, 5), restart, world, island.name, island.step_seconds, rng.randint(1, 3))
        case "syncer" if world.coordinator and not world.end:
            world.kill_syncer()
            world.after(rng.uniform(0, 8), world.start_syncer)
        case "everything" if world.coordinator and not world.end:
            survivors = [each for each in world.islands.values() if each.alive]
            world.kill_everything()
            world.after(1, world.start_syncer)
            for each in survivors:
                world.after(
                    rng.uniform(1, 3),
                    functools.partial(Island, in_place=True),
                    world,
                    each.name,
                    each.step_seconds,
                    each.batch_size,
                )
        case "freeze":
            island.frozen_until = world.now + rng.uniform(1, 15)
        case "sever":
            world.sever(island.connection)
        case "poison":
            island.poisoned = True
        case "flip" if island.trace and world.checkpoints:
            island.flip_a_bit(rng.randrange(len(island.anchors)))


def slow_payloads(world, name, seconds):
    """Other messages then overtake them."""
    world.islands[name].payload_seconds = seconds


def stormy_world(method, seed, kind=World):
    rng = random.Random(seed)
    weather = Weather(*(rng.choice([0, rate / 10, rate]) for rate in (0.3, 0.3, 0.05, 0.02)))
    world = kind(random_spec(rng, method), seed, weather, merge_seconds=rng.choice([0.01, 0.5, 2]))
    for name in world.settings.islands:
        speed, batch_size, latency = rng.choice([1, 1, 1.2, 3]), rng.randint(1, 3), rng.choice([0.01, 0.4])
        world.after(rng.uniform(0, 3), Island, world, name, speed, batch_size, latency, 0.2)
        world.at(rng.uniform(3, 8), slow_payloads, world, name, rng.choice([0, 0.3, 1.5]))
    for _ in range(rng.randint(0, 8)):
        world.at(rng.uniform(4, STORM_SECONDS), injection, world, rng)
    for time in range(5, STORM_SECONDS, 5):
        world.at(time + rng.random(), lambda: world.sever(rng.choice([None, *world.connections.values()])))
    world.at(STORM_SECONDS, world.heal)
    return world


def keep_asking_to_leave(world, island):
    """As a syncer's loop does: each epoch hears of the request, and of whether an earlier one has granted it."""
    refusals = [answer.refusal for answer in world.answers]
    if world.coordinator and not world.end and not any(refusals):
        world.tell_syncer(Leave("request", island, is_granted=bool(refusals)))
    if not world.end:
        world.after(1, keep_asking_to_leave, world, island)


def test_a_snapshot_that_is_restored_twice_before_any_step_loses_no_data():
    world = stormy_world("streaming", 86, ShardedWorld).run()
    assert [event["source"] for event in world.recorded("training_began")][-2:] == ["cut", "cut"]
    world.check_the_budget_is_kept()


def test_a_snapshot_is_not_restored_again_once_its_rounds_in_flight_are_merged():
    shape = "method.period=1", "method.fragments=8", "method.overlap=0", "train.steps=12", "train.batch_size=2"
    spec = long_period_spec("method=streaming", "topology.count=2", "checkpoint.every_seconds=7", *shape)
    world = ShardedWorld(spec, merge_seconds=0.5)
    world.add_islands()
    while not world.checkpoints:
        world.run(until=world.now + 0.1)
    world.kill_everything()
    world.start_syncer()
    world.add_islands()
    rounds = len(world.recorded("round"))
    while len(world.recorded("round")) == rounds:
        world.run(until=world.now + 0.1)
    world.run(until=world.now + 0.3).kill_syncer()  # the islands have the update, and have yet to step
    world.start_syncer()
    assert world.run().end.state == "finished"
    assert [event["source"] for event in world.recorded("training_began")] == ["seed", "cut", "checkpoint"]
    world.check_the_budget_is_kept()


def test_a_shard_keeps_no_rows_that_arrive_after_their_connection_has_ended():
    assert stormy_world("decoupled", 137, ShardedWorld).run().end.state == "finished"


@pytest.mark.parametrize("method", ["decoupled", "streaming", "diloco"])
@pytest.mark.parametrize("kind", [World, ShardedWorld])
@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 100), marks=pytest.mark.slow)], ids=str)
def test_invariants_hold_in_a_storm_and_the_run_finishes_after_it(method, kind, seeds):
    rounds = 0
    for seed in seeds:
        try:
            world = stormy_world(method, seed, kind)
            if seed % 3 == 2:
                world.at(5 + seed % 40, keep_asking_to_leave, world, "island-0")
            world.run()
            assert world.end is not None, "the run hung"
            assert world.end.state == "finished", world.end.reason
            world.check_the_budget_is_kept()
            anchors, flipped = world.evaluated
            assert flipped or anchors == world.model, "the last evaluation was not of the final model"
        except AssertionError as error:
            error.add_note(f"with seed {seed}")
            raise
        rounds += len(world.recorded("round"))
    assert rounds > 5 * len(seeds)
