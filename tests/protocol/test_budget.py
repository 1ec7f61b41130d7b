"""A finished run has trained on every sequence of its budget, in virtual time: a usual step takes a second."""

import random

import pytest

from diloco_cli.protocol.positions import Positions, listed
from diloco_cli.store.history.progress import Progress
from support.specs import long_period_spec, make_spec
from support.world import Island, World

METHODS = ["decoupled", "streaming", "diloco"]


def world_of(method, *overrides, seed=0):
    return World(
        long_period_spec(f"method={method}", "train.batch_size=2", "failure.stragglers.action=report", *overrides), seed
    )


def kept_sequences(world):
    """By the world's own account, in which a sequence counts by the share of the fragments that have it."""
    fragments = world.settings.method.fragments
    return sum(world.in_model.values()) / fragments


def reported_repeats(world, spec):
    """Returns the sequences that a summary would call repeated."""
    progress = Progress.of(spec)
    steps = [
        {"event": "step", "island": island.name, "time": time, "step": 1, "seconds": 1, "tokens": len(step.positions)}
        for island in world.lives
        for time, step in zip(island.step_times, island.trace, strict=True)
    ]
    seq_len = world.settings.seq_len
    recounts = [event | {"tokens": event["tokens"] // seq_len} for event in world.recorded("recount")]
    for event in sorted(steps + recounts, key=lambda event: event["time"]):
        progress.add(event)
    progress.add({"event": "run_end", "time": world.now, "tokens": world.coordinator.ledger.tokens // seq_len})
    return progress.repeated_tokens


def test_positions_behave_as_a_set():
    rng = random.Random(0)
    positions, model = Positions(), set()
    for _ in range(3000):
        start = rng.randrange(60)
        span = start, start + rng.randrange(8)
        match rng.choice(["add", "add", "extract", "take"]):
            case "add":
                positions.add([span])
                model |= set(range(*span))
            case "extract":
                assert listed(positions.extract([span])) == sorted(model & set(range(*span)))
                model -= set(range(*span))
            case "take":
                lowest = sorted(model)[: start % 4]
                assert listed(positions.take(start % 4)) == lowest
                model -= set(lowest)
        assert (listed(positions.spans), len(positions), start in positions) == (
            sorted(model),
            len(model),
            start in model,
        )
        assert all(first[1] < second[0] for first, second in zip(positions.spans, positions.spans[1:], strict=False))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("sequences", [1, 155, 1000])
def test_uneven_islands_train_each_sequence_once_and_finish_together(method, sequences):
    world = world_of(method, "topology.count=2", f"train.tokens={sequences * 64}")
    fast, slow = world.add_islands(1, 3)
    assert world.run().end.state == "finished"
    whole_batches = sequences + sequences % 2
    assert sum(world.trained.values()) == len(world.trained) == whole_batches
    assert set(range(sequences)) <= set(world.trained)
    if method == "decoupled":
        assert max(fast.step_times, default=0) == pytest.approx(max(slow.step_times, default=0), abs=4)
    else:
        assert len(fast.trace) == pytest.approx(len(slow.trace), abs=1)


@pytest.mark.parametrize(
    ("islands", "steps", "killed_at"), [(4, 200, 5.5), (1, 20, 19.5)], ids=["early", "alone, at the end"]
)
def test_the_steps_of_a_killed_island_are_taken_again(islands, steps, killed_at):
    world = world_of("diloco", "method.period=100", f"train.steps={steps}", f"topology.count={islands}")
    victim, *_ = world.add_islands()
    world.at(killed_at, victim.kill)
    world.at(killed_at + 3, Island, world, victim.name)
    assert world.run().end.state == "finished"
    assert kept_sequences(world) == islands * steps * 2
    assert sum(world.trained.values()) == (islands * steps + len(victim.trace)) * 2


def test_the_steps_that_are_taken_again_have_the_learning_rates_of_the_lost_ones():
    world = world_of("diloco", "method.period=100", "train.steps=20", "topology.count=1")
    (victim,) = world.add_islands()
    world.at(19.5, victim.kill)
    world.at(25, Island, world, victim.name)
    retaken = world.run().islands[victim.name].trace
    assert [step.progress for step in retaken] == pytest.approx([step / 20 for step in range(1, 21)])


def test_islands_do_not_train_beyond_the_budget_while_the_syncer_is_away():
    world = world_of("decoupled", "train.steps=100")
    world.add_islands()
    world.at(90, world.kill_syncer)
    world.at(250, world.start_syncer)
    assert world.run().end.state == "finished"
    assert sorted(world.trained.elements()) == list(range(4 * 100 * 2))


def test_steps_that_miss_every_round_use_none_of_the_budget():
    world = world_of("decoupled", "train.steps=200", "topology.count=2", "method.overlap=2", "method.grace=0")
    Island(world, "island-0")
    Island(world, "island-1", latency=9)
    assert world.run().end.state == "finished"
    assert world.trained.total() > 1.5 * len(world.trained)
    world.check_the_budget_is_kept()


def halting_world(seed):
    """Two islands that pause often, long enough to miss rounds but never to be lost."""
    rng = random.Random(seed)
    shape = "method.period=6", "method.fragments=3", "train.batch_size=4", "failure.heartbeat_seconds=200"
    world = World(make_spec(*shape, "topology.count=2", "train.steps=60"), seed, merge_seconds=rng.choice([0.2, 2]))
    for name in world.settings.islands:
        Island(world, name, rng.choice([1, 1.3]), batch_size=4, latency=rng.choice([0.1, 1, 2]), jitter=0.9)

    def pause_an_island():
        rng.choice(list(world.islands.values())).frozen_until = world.now + rng.uniform(0, 8)

    for _ in range(10):
        world.at(rng.uniform(5, 80), pause_an_island)
    return world


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 300), marks=pytest.mark.slow)], ids=str)
def test_steps_that_missed_their_rounds_come_back_whole_so_the_run_ends_exactly_on_its_budget(seeds):
    repeats = 0
    for seed in seeds:
        world = halting_world(seed)
        assert world.run().end.state == "finished", seed
        assert world.coordinator.ledger.tokens == world.settings.budget, seed
        assert set(world.trained) == set(world.in_model) == set(range(2 * 60 * 4)), seed
        assert not any(batches for island in world.lives for batches in island.unmerged), seed
        repeats += world.trained.total() - len(world.trained)
    assert repeats


def disturbed_world(method, seed):
    rng = random.Random(seed)
    shape = [f"method.period={rng.choice([4, 12])}", f"data.block_size={rng.choice([1, 5, 32])}"]
    if method != "diloco":
        shape.append(f"method.fragments={rng.choice([1, 4])}")
    spec = long_period_spec(f"method={method}", *shape).with_values("topology", count=rng.randint(1, 4))
    spec = spec.with_values("train", tokens=64 * rng.randint(20, 400)).with_values("checkpoint", every_seconds=15)
    world = World(spec, seed)
    for name in world.settings.islands:
        Island(world, name, rng.choice([1, 1, 1.5, 3]), batch_size=rng.randint(1, 4))

    def replace_an_island():
        island = rng.choice(list(world.islands.values()))
        if island.alive and not world.end:
            island.kill()
            world.after(rng.uniform(1, 10), Island, world, island.name, island.step_seconds, island.batch_size)

    def replace_the_syncer():
        if world.coordinator and not world.end:
            world.kill_syncer()
            world.after(rng.uniform(1, 30), world.start_syncer)

    def cut_a_connection():
        world.sever(rng.choice(list(world.islands.values())).connection)

    for _ in range(rng.randint(0, 5)):
        world.at(rng.uniform(2, 100), rng.choice([replace_an_island, replace_the_syncer, cut_a_connection]))
    return world, spec


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 150), marks=pytest.mark.slow)], ids=str)
def test_under_uneven_speeds_and_faults_the_budget_is_kept_and_repeats_are_counted(method, seeds):
    for seed in seeds:
        world, spec = disturbed_world(method, seed)
        try:
            assert world.run().end.state == "finished"
            world.check_the_budget_is_kept()
            a_step_each = sum(island.batch_size for island in world.islands.values())
            repeats = world.trained.total() - len(world.trained)
            assert reported_repeats(world, spec) == pytest.approx(repeats, abs=a_step_each)
            if method != "decoupled":  # whose rounds may go on without a slow island, and then overwrite its steps
                assert kept_sequences(world) >= spec.budget / 64 - a_step_each
        except AssertionError as error:
            error.add_note(f"with seed {seed}")
            raise
