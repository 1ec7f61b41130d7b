"""`streaming` and `diloco`, in virtual time."""

import random

import pytest

from diloco_cli.protocol.participant.tasks import Overwrite
from support.specs import make_spec
from support.world import Island, World

SHAPES = [
    ("method=streaming",),
    ("method=streaming", "method.period=5", "method.fragments=12", "method.overlap=3"),
    ("method=streaming", "method.period=9", "method.fragments=2", "method.overlap=0"),
    ("method=diloco",),
]


def world_of(*overrides, steps=61, **settings):
    return World(make_spec(f"train.steps={steps}", "train.batch_size=2", "data.block_size=3", *overrides), **settings)


@pytest.mark.parametrize("shape", SHAPES, ids=" ".join)
@pytest.mark.parametrize("steps", [1, pytest.param(48, marks=pytest.mark.slow), 61])
def test_timing_changes_nothing(shape, steps):
    outcomes = []
    for seed in range(6):
        rng = random.Random(seed)
        world = world_of(*shape, steps=steps, seed=seed, merge_seconds=rng.choice([0.01, 3]))
        for index, name in enumerate(world.settings.islands):

            def start(name=name, index=index, world=world, rng=rng):
                island = Island(world, name, rng.uniform(0.2, 3), latency=rng.uniform(0, 2), jitter=0.5)
                # Each kind of device starts from values of its own, the same ones in every run.
                island.protocol.anchors = [type(s)(s.version, index) for s in island.protocol.anchors]
                island.anchors = [index] * len(island.anchors)

            world.at(rng.uniform(0, 100), start)
        assert world.run().end.state == "finished"
        traces = {name: island.trace for name, island in world.islands.items()}
        assert all(len(trace) == steps for trace in traces.values())
        assert all(len(round["islands"]) == 4 for round in world.recorded("round"))
        outcomes.append((world.model, traces))
    assert all(outcome == outcomes[0] for outcome in outcomes)


@pytest.mark.parametrize("overlap", [0, 1, 5])
@pytest.mark.parametrize("merge_seconds", [0.001, 4])
def test_an_update_is_applied_exactly_tau_steps_after_the_contribution(overlap, merge_seconds):
    world = world_of("method=streaming", f"method.overlap={overlap}", merge_seconds=merge_seconds)
    island, *_ = world.add_islands()
    applied, carry_out = [], island.carry_out

    def watch(tasks):
        applied.extend(len(island.trace) for task in tasks if isinstance(task, Overwrite) and not task.is_exact)
        carry_out(tasks)

    island.carry_out = watch
    world.run()
    assert applied == [*range(1 + overlap, 61), *[61] * 24]


def test_diloco_merges_the_whole_model_every_period_and_at_the_end():
    world = world_of("method=diloco")
    world.add_islands()
    assert [round["steps"] for round in world.run().recorded("round")] == [[24] * 4, [24] * 4, [13] * 4]


def test_data_follows_from_the_step_and_the_islands_index():
    world = world_of("method=streaming", "data.block_size=2")
    islands = world.add_islands(3, 1, 2, 0.5)
    world.run()
    for index, island in enumerate(islands):
        assert [step.positions[0] // 2 for step in island.trace] == list(range(index, 4 * 61, 4))


@pytest.mark.parametrize("shape", SHAPES, ids=" ".join)
def test_the_others_use_up_the_budget_of_a_lost_island(shape):
    world = world_of(*shape, steps=200)
    victim, *_ = world.add_islands()
    world.at(40, victim.kill)
    assert world.run().end.state == "finished"
    world.check_the_budget_is_kept()
