"""A global model that diverges, in virtual time: one step takes a second."""

import math
import random

import pytest

from diloco_cli.protocol.coordinator.health.loss_watch import LossWatch
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.protocol.state import CoordinatorState, LossRecord
from diloco_cli.store.checkpointing.retention import retained
from support.specs import long_period_spec
from support.world import World


def with_bad_data(positions, *overrides, loss=6.0, seed=0):
    """An island that has met it stays bad."""
    job = "train.steps=400", "train.batch_size=2", "topology.count=2", "checkpoint.every_seconds=20"
    world, spoiled = World(long_period_spec(*job, *overrides), seed), set()

    def loss_of(island, step):
        spoiled.update([island] * (step.positions[0] in positions))
        return loss if island in spoiled else world.random.uniform(1, 1.8)

    world.loss_of = loss_of
    world.add_islands()
    return world


@pytest.mark.parametrize("method", ["decoupled", "streaming", "diloco"])
@pytest.mark.parametrize("loss", [6, math.nan])
def test_it_goes_back_to_before_the_bad_data_and_never_meets_that_again(method, loss):
    world = with_bad_data(bad := range(700, 1100), f"method={method}", loss=loss)
    assert (world.run().end.state, len(world.recorded("rollback"))) == ("finished", 1)
    began = world.recorded("training_began")[-1]
    assert (began["source"], 300 < began["tokens"] / 64 <= 700) == ("checkpoint", True)
    assert max(world.trained[position] for position in bad) == 1
    assert world.coordinator.ledger.tokens == world.settings.budget


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_it_finishes_whenever_the_syncer_dies_or_an_island_is_cut_off(seed):
    world, rng = with_bad_data(range(500, 800), seed=seed), random.Random(seed)
    world.run(until=rng.uniform(130, 180))
    if seed % 2:
        world.kill_syncer()
        world.after(5, world.start_syncer)
    else:
        world.islands["island-1"].frozen_until = world.now + 100
    assert (world.run().end.state, len(world.recorded("rollback"))) == ("finished", 1)
    assert all(island.started_at > world.recorded("rollback")[0]["time"] for island in world.islands.values())


def test_with_no_good_checkpoint_it_begins_again():
    world = with_bad_data(range(200, 400), "checkpoint.every_seconds=60")
    assert world.run().end.state == "finished"
    assert [(each["source"], each["tokens"]) for each in world.recorded("training_began")] == [("seed", 0)] * 2


def test_one_bad_island_among_several_is_no_divergence():
    world = with_bad_data(())
    world.loss_of = lambda island, step: math.inf if island.name == "island-0" and step.positions[0] % 8 else 1
    assert (world.run().end.state, world.recorded("rollback")) == ("finished", [])


def test_out_of_rollbacks_it_fails_and_the_last_good_checkpoint_is_never_pushed_out():
    world = with_bad_data(range(700, 1100), "failure.max_rollbacks=0", "checkpoint.every_seconds=5")
    assert (world.run().end.state, "rose from" in world.end.reason) == ("failed", True)
    assert 300 < world.end.good_tokens / 64 <= 700
    states = {name: state for name, (state, *_) in sorted(world.checkpoints.items())}
    kept = [
        states[name].tokens / 64 for name in sorted(retained(states, long_period_spec("checkpoint.keep=1").checkpoint))
    ]
    assert world.end.good_tokens / 64 - 30 < kept[0] <= world.end.good_tokens / 64


@pytest.mark.parametrize("method", ["decoupled", "streaming", "diloco"])
def test_a_final_model_that_is_far_worse_than_an_earlier_one_is_rolled_back(method):
    world = with_bad_data((), f"method={method}")
    world.held_out_losses = iter([2.5, 2.4, 2.3, 6.5, 2.2])
    assert world.run().end.state == "finished"
    assert [event["reason"] for event in world.recorded("rollback")] == ["the held-out loss rose from 2.30 to 6.50"]
    assert world.recorded("eval")[-1]["loss"] == 2.2


def test_overfitting_is_no_divergence():
    world = with_bad_data(())
    world.settings.epoch_tokens = world.settings.budget // 10
    world.kill_syncer()
    world.start_syncer()
    world.loss_of = lambda _island, step: 2 - step.progress
    world.held_out_losses = iter([2.5, 3, 3.6, 4.2])
    assert (world.run().end.state, world.recorded("rollback")) == ("finished", [])


def test_a_checkpoint_follows_each_evaluation_if_the_best_are_kept():
    world = with_bad_data((), "checkpoint.every_seconds=999", "checkpoint.keep_best=1").run()
    assert [state.eval_loss for state, *_ in world.checkpoints.values()] == [1.0] * 4


@pytest.mark.parametrize(
    ("save_seconds", "expected"), [(1, [(1, True), (2, True), (2, False)]), (300, [(1, True), (2, True)])]
)
def test_a_milestone_that_is_passed_during_a_save_is_the_next_checkpoint(save_seconds, expected):
    world = with_bad_data((), "checkpoint.every_seconds=999", "checkpoint.milestone_tokens=45000")
    world.save_seconds = save_seconds
    states = [state for state, *_ in world.run().checkpoints.values()]
    assert [(state.tokens // 45000, state.is_milestone) for state in states] == expected


def test_the_best_and_the_milestones_are_kept_beyond_the_newest():
    marks = [{"eval_loss": 3}, {"is_milestone": True}, {"eval_loss": 1}, {}, {"eval_loss": 2}, {}, {}]
    states = {str(n): CoordinatorState(tokens=n, losses=LossRecord(n), **each) for n, each in enumerate(marks)}
    assert retained(states, long_period_spec("checkpoint.keep=1", "checkpoint.keep_best=2").checkpoint) == {
        "1",
        "2",
        "4",
        "6",
    }


@pytest.mark.parametrize(("source", "is_divergence"), [(None, False), ("runs/earlier", True)])
def test_only_a_trained_model_diverges_within_its_first_steps(source, is_divergence):
    spec = long_period_spec().with_values("init", source=source)
    watch = LossWatch(ProtocolSettings(spec), 1, CoordinatorState())
    assert watch.evaluated(5.85, tokens=512) is None
    assert bool(watch.evaluated(8.62, tokens=1024)) == is_divergence
