"""Losing an island, the syncer or everything, in virtual time."""

import itertools
import random
from collections import Counter

import pytest

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.actions import Stop
from diloco_cli.protocol.settings import ProtocolSettings
from support.specs import long_period_spec
from support.world import Island, World

SYNCHRONOUS = [
    ("method=streaming",),
    ("method=streaming", "method.period=5", "method.fragments=12", "method.overlap=3"),
    ("method=diloco", "method.period=7"),
]


def spec_of(*overrides):
    return long_period_spec("train.steps=150", "train.batch_size=2", "checkpoint.every_seconds=10", *overrides)


def world_of(*overrides, **settings):
    return World(spec_of(*overrides), **settings)


def resume(world, *overrides):
    if overrides:
        world.settings = ProtocolSettings(spec_of(*overrides))
    world.start_syncer()
    return world.add_islands()


def rounds_with(world, name, after):
    return [round for round in world.recorded("round") if name in round["islands"] and round["time"] > after]


@pytest.mark.parametrize("method", ["decoupled", "streaming"])
@pytest.mark.parametrize("offset", range(6))
def test_an_island_rejoins_at_every_offset_of_the_cycle(method, offset):
    world = world_of(f"method={method}", "method.period=6", "method.fragments=6", "train.steps=60")
    victim, survivor, *_ = world.add_islands()
    world.at(30.3, victim.kill)
    world.at(35 + offset, Island, world, victim.name)
    assert world.run().end.state == "finished"
    reborn = world.islands[victim.name]
    assert reborn.anchors == survivor.anchors == world.model
    before_the_last_cycle = world.recorded("round")[:-6]
    assert all(len(round["islands"]) == 4 for round in before_the_last_cycle if round["time"] > 39 + offset)
    assert reborn.trace[0].progress == pytest.approx((4 * 30 + 3 * (5 + offset)) / 240, abs=0.05)
    assert reborn.protocol.step >= len(victim.trace) + len(reborn.trace)


def test_optimizer_state_come_from_the_islands_own_checkpoint_else_a_peers_else_start_fresh():
    world = world_of("topology.count=2")
    first, _ = world.add_islands()
    world.at(4, first.kill)
    fresh, peers, own = [], [], []
    world.at(5, lambda: fresh.append(Island(world, "island-0")))
    world.at(15, lambda: fresh[0].kill())
    world.at(30, lambda: peers.append(Island(world, "island-7", extra=True)))
    world.at(31, lambda: own.append(Island(world, "island-0")))
    world.run()
    assert first.restored == []
    assert fresh[0].restored == [None]
    assert [step.warmup_factor for step in fresh[0].trace[:9]] == pytest.approx([n / 9 for n in range(1, 10)])
    scheduled = [world.settings.learning_rate(step.progress) for step in fresh[0].trace[:9]]
    assert [step.rate for step in fresh[0].trace[:9]] == pytest.approx([r * n / 9 for n, r in enumerate(scheduled, 1)])
    assert peers[0].restored == [m.SavedOptimizer("00001-0000002", "island-1")]
    assert own[0].restored == [m.SavedOptimizer("00001-0000001", "island-0")]
    assert own[0].trace[0].warmup_factor == 1


def test_a_joiner_whose_copy_takes_three_cycles_catches_up_and_holds_nobody_up():
    world = world_of("train.steps=400")
    survivors = world.add_islands(1, 1, 1)
    world.at(200, Island, world, "island-3", 1, 2, 4.5)  # a round trip of 9 s for each two fragments
    world.run()
    joined = next(event["time"] for event in world.recorded("island_joined") if event["island"] == "island-3")
    assert joined - 200 > 3 * 24
    assert {round["fragment"] for round in rounds_with(world, "island-3", joined)} == set(range(24))
    assert max(b - a for a, b in itertools.pairwise(survivors[0].step_times)) < 1.06


def test_a_download_that_is_cut_halfway_goes_on_from_there():
    world = world_of("topology.count=2")
    world.add_islands(1)
    world.run(until=40)
    late = Island(world, "island-1", latency=0.1)
    world.run(until=41.3)
    assert 6 < sum(revision.version != m.INITIAL for revision in late.protocol.anchors) < 18
    world.sever(late.connection)
    world.run()
    assert late.anchors == world.model
    assert len(rounds_with(world, late.name, 0)) > 100


@pytest.mark.parametrize("method", ["decoupled", "streaming"])
def test_three_islands_join_at_once_the_run_ends_sooner_and_leaving_is_no_fault(method):
    world = world_of(f"method={method}", "topology.count=1", "train.steps=400", "failure=strict")
    world.add_islands()
    world.run(until=20)
    extras = [Island(world, f"island-{index}", extra=True) for index in (1, 2, 3)]
    world.run(until=60)
    extras[0].say(m.Goodbye())
    extras[0].alive = False
    assert world.run().end.state == "finished"
    assert max(len(round["islands"]) for round in world.recorded("round")) == 4
    assert [event["island"] for event in world.recorded("island_left")] == ["island-1"]
    assert world.recorded("round")[-1]["time"] < 160


@pytest.mark.parametrize("method", ["decoupled", "streaming"])
def test_a_standby_takes_a_lost_islands_slot_and_the_replacement_stands_by(method):
    world = world_of(f"method={method}", "topology.count=2", "failure.standby=1")
    victim, _, standby = world.add_islands()
    world.run(until=30)
    assert standby.trace == []
    assert standby.anchors == world.model
    victim.kill()
    world.at(36, Island, world, victim.name)
    world.run()
    assert rounds_with(world, standby.name, 0)[0]["time"] < 34
    assert world.islands[victim.name].trace == []
    assert max(len(round["islands"]) for round in world.recorded("round")) == 2
    (recovery,) = world.recorded("recovery")
    assert (recovery["lost"], recovery["by"]) == ("island-0", "island-2")


def test_a_recovery_is_timed_in_phases():
    world = world_of("failure.heartbeat_seconds=8")
    victim, *_ = world.add_islands()
    world.at(20, setattr, victim, "alive", False)

    def restart():
        Island(world, victim.name).started_at -= 5

    world.at(36, restart)
    (recovery,) = world.run().recorded("recovery")
    assert recovery["phases"] == pytest.approx(
        {"detect": 8, "schedule": 3, "start": 5, "restore": 0.3, "first_merge": 1.5}, abs=1
    )
    assert recovery["seconds"] == pytest.approx(sum(recovery["phases"].values()))


@pytest.mark.parametrize(("absence", "exact_copies"), [(10, 0), (174, 6)])
def test_a_short_absence_is_made_up_from_the_log_of_updates(absence, exact_copies):
    world = world_of("topology.count=2", "train.steps=300")
    away, _ = world.add_islands()
    world.run(until=40.5)
    world.sever(away.connection)
    away.frozen_until = 40.5 + absence
    copies, transmit = [], world.transmit
    world.transmit = lambda *each: (isinstance(each[2], m.Copy) and copies.append(each[2]), transmit(*each))
    world.run()
    assert len(copies) >= min(absence - 2, 24)
    assert sum(copy.base is None for copy in copies) == pytest.approx(exact_copies, abs=exact_copies / 2)
    assert away.anchors == world.model


def test_a_new_syncer_records_which_islands_have_come_back():
    world = world_of("topology.count=3")
    islands = world.add_islands()
    world.run(until=5.5)
    world.kill_syncer()
    islands[1].kill()
    world.start_syncer()
    first, second = world.run().recorded("training_began")
    assert (first["connected"], second["connected"]) == (["island-0", "island-1", "island-2"], ["island-0", "island-2"])


@pytest.mark.parametrize("method", ["decoupled", "streaming"])
@pytest.mark.parametrize("killed_at", [5.5, 47.5])
def test_a_new_syncer_goes_on_from_the_islands_and_nobody_rolls_back(method, killed_at):
    world = world_of(f"method={method}", "data.block_size=4", "checkpoint.every_seconds=30")
    islands = world.add_islands()
    world.run(until=killed_at)
    model, rounds = world.model, world.coordinator.rounds.completed
    world.kill_syncer()
    world.run(until=killed_at + 6)
    assert islands[0].anchors == model
    world.start_syncer()
    assert world.run().end.state == "finished"
    began = world.recorded("training_began")[-1]
    assert (began["source"], began["round"]) == ("islands", rounds)
    numbers = [round["round"] for round in world.recorded("round")]
    assert numbers == list(range(len(numbers)))
    assert all(island.restored == [] for island in islands)
    assert sorted(world.trained.elements()) == list(range(150 * 4 * 2))
    if method == "decoupled":
        assert max(b - a for a, b in itertools.pairwise(islands[0].step_times)) < 1.06


def test_a_new_syncer_that_finds_no_intact_model_fails():
    world = world_of("topology.count=1")
    (island,) = world.add_islands()
    world.run(until=5)
    world.kill_syncer()
    island.flip_a_bit(20)
    world.start_syncer()
    assert world.run().end.reason == "no island had an intact model for 300 s"


def test_a_late_island_that_is_ahead_of_the_new_syncer_is_taken_back():
    world = world_of("topology.count=2", "checkpoint.every_seconds=1000")
    ahead, behind = world.add_islands()
    world.run(until=20)
    world.sever(behind.connection)
    behind.frozen_until = 30
    world.run(until=29)
    world.kill_syncer()
    ahead.frozen_until = 35
    world.start_syncer()
    assert world.run().end.state == "finished"
    assert ahead.anchors == behind.anchors == world.model


@pytest.mark.parametrize(
    "shape",
    [*(pytest.param(shape, marks=pytest.mark.slow) for shape in SYNCHRONOUS[:-1]), SYNCHRONOUS[-1]],
    ids=" ".join,
)
def test_a_synchronous_run_that_is_killed_or_stopped_again_and_again_ends_with_the_same_bits(shape):
    def finish(seed, interruptions):
        rng, world = random.Random(seed), world_of(*shape, "checkpoint.every_seconds=3", "data.block_size=3")
        world.random.randrange = lambda _: 0  # one kind of device
        world.add_islands(*(rng.uniform(0.8, 1.2) for _ in range(4)))
        for _ in range(interruptions):
            if world.run(until=world.now + rng.uniform(1, 45)).end:
                break
            if rng.random() < 0.3:
                world.tell_syncer(Stop("stopped", "asked to"))
                world.run(until=world.now + 20)
            world.kill_everything()
            resume(world)
        assert world.run().end.state == "finished"
        return world.model, [event["source"] for event in world.recorded("training_began")]

    undisturbed, _ = finish(0, interruptions=0)
    outcomes = [finish(seed, interruptions=6) for seed in range(12)]
    assert all(model == undisturbed for model, _ in outcomes)
    assert sum(sources.count("cut") for _, sources in outcomes) > 30


@pytest.mark.parametrize("method", ["decoupled", "streaming"])
def test_a_resume_repeats_the_data_since_the_checkpoint_and_takes_another_fleet(method):
    world = world_of(f"method={method}", "data.block_size=2", "checkpoint.every_seconds=30")
    world.add_islands()
    world.run(until=50)
    saved = world.recorded("checkpoint")[-1]["tokens"] // world.settings.seq_len
    before, world.trained = set(world.trained), Counter()
    world.kill_everything()
    islands = resume(world, f"method={method}", "data.block_size=2", "topology.count=2", "train.steps=400")
    assert world.run().end.state == "finished"
    kept = world.recorded("recount")[-1]["tokens"] // world.settings.seq_len
    assert saved - kept == pytest.approx(12 * 4 * 2, abs=16), "on average, half of a period was not merged"
    assert len(before - set(world.trained)) == kept
    assert sum(world.trained.values()) == 400 * 2 * 2 - kept
    assert [island.restored[0].island for island in islands] == ["island-0", "island-1"]
    assert islands[0].trace[0].progress == pytest.approx(kept / 1600, abs=0.0075)


@pytest.mark.parametrize("method", ["decoupled", "streaming"])
def test_a_restart_after_the_last_round_changes_nothing_and_ends(method):
    world = world_of(f"method={method}")
    world.add_islands()
    model = world.run().model
    world.kill_everything()
    islands = resume(world)
    assert world.run().end.state == "finished"
    assert world.model == model
    assert all(island.trace == [] and island.exit for island in islands)


def test_a_snapshot_that_loses_an_island_is_discarded():
    world = world_of("method=streaming")
    victim, *_ = world.add_islands()
    while not world.island_saves:
        world.run(until=world.now + 0.1)
    victim.kill()
    world.run(until=world.now + 20)
    assert [(name, state.snapshot is not None) for name, (state, *_) in world.checkpoints.items()] == [
        ("00001-0000002", False),
        ("00001-0000003", True),
    ]


def test_a_synchronous_run_has_checkpoints_though_an_island_can_never_save():
    world = world_of("method=streaming")
    world.add_islands()
    transmit = world.transmit

    def fail_to_save(connection, direction, message):
        if isinstance(message, m.Saved) and connection.island.name == "island-0":
            message = m.Saved(message.checkpoint, "No space left on device")
        transmit(connection, direction, message)

    world.transmit = fail_to_save
    assert len(world.run(until=100).checkpoints) > 5


def test_a_run_fails_once_checkpoints_keep_failing():
    world = world_of("failure.outage_seconds=30")
    world.add_islands()
    world.at(15, setattr, world, "disk_error", "No space left on device")
    assert world.run().end.reason == "checkpoints cannot be saved: No space left on device"
    assert len(world.checkpoints) == 1


@pytest.mark.parametrize("method", ["decoupled", "streaming"])
@pytest.mark.parametrize("seconds", [60, 280])
def test_a_run_outlasts_a_full_disk_even_at_its_end(method, seconds):
    world = world_of(f"method={method}")
    world.add_islands()
    world.at(15, setattr, world, "disk_error", "No space left on device")
    world.at(15 + seconds, setattr, world, "disk_error", None)
    assert world.run().end.state == "finished"
    assert 3 < len(world.recorded("checkpoint_failed")) <= seconds / 10
    assert world.recorded("checkpoint")[-1]["tokens"] >= world.settings.budget


def test_a_run_that_diverges_keeps_its_last_good_checkpoint():
    world = world_of("checkpoint.every_seconds=0", "failure.max_rollbacks=0")
    world.poison_lasts = True
    for island in world.add_islands():
        world.at(20, setattr, island, "poisoned", True)
    assert "diverged" in world.run().end.reason
    assert 18 < world.recorded("checkpoint")[-1]["time"] < 24


def test_one_islands_bad_contribution_does_not_end_checkpoints():
    world = world_of("topology.count=1", "failure.standby=1")
    sick, _ = world.add_islands()
    world.at(15, setattr, sick, "poisoned", True)
    assert len(world.run().recorded("checkpoint")) > 10


def test_a_checkpoint_does_not_wait_for_ever_for_an_island():
    world = world_of("topology.count=1", "failure.progress_seconds=40")
    world.add_islands()
    transmit = world.transmit
    world.transmit = lambda *each: isinstance(each[2], m.Saved) or transmit(*each)
    assert world.run().end.state == "finished"
    assert world.recorded("warning")[0]["message"] == "island-0 could not save: it took over 40 s"
    assert len(world.checkpoints) > 2


@pytest.mark.parametrize("method", ["decoupled", "streaming"])
def test_syncers_that_each_live_briefly_still_save_and_evaluate_on_schedule(method):
    world = world_of(
        f"method={method}", "train.steps=400", "checkpoint.every_seconds=60", "eval.count=10", "method.fragments=3"
    )
    world.add_islands()
    for preemption in range(20, 400, 20):
        world.at(preemption, world.kill_syncer)
        world.at(preemption + 8, world.start_syncer)
    assert world.run().end.state == "finished"
    saves = [0, *(event["time"] for event in world.recorded("checkpoint"))]
    gaps = [later - earlier for earlier, later in itertools.pairwise(saves[:-1])]
    assert len(gaps) >= 4
    assert all(50 < gap < 120 for gap in gaps), gaps
    tenths = [10 * event["tokens"] // world.settings.budget for event in world.recorded("eval")]
    assert tenths == list(range(1, 11))
