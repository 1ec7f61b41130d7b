"""Who is let in, who is given up on, and when the run fails."""

import copy

import msgspec
import pytest

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.actions import Disconnect, Received
from diloco_cli.protocol.participant.participant import Participant
from support.specs import long_period_spec
from support.world import Island, World


def world_of(*overrides):
    return World(long_period_spec("train.steps=400", "train.batch_size=2", "topology.count=2", *overrides))


def losses(world):
    return [(event["island"], event["reason"]) for event in world.recorded("island_lost")]


@pytest.mark.parametrize("version", [1, m.PROTOCOL_VERSION + 1])
def test_either_side_refuses_another_protocol_version_and_names_both(version):
    world = world_of()
    participant = Participant(world.settings, m.Hello("island-0", 1, 0, 2, 1, False, {}, ()), [0] * 24)
    hello = msgspec.structs.replace(participant.connect(0, 0), protocol=version)
    refused, sent, closed = world.coordinator.handle([Received(7, hello)], 0)
    assert f"island speaks protocol version {version}, and the syncer version 4" in refused.fields["reason"]
    assert (sent.message.failed, sent.message.reason, closed) == (
        True,
        f"refused: {refused.fields['reason']}",
        Disconnect(7),
    )
    (exit,) = participant.receive(0, m.Welcome(1, version))
    assert exit.failed
    assert f"island speaks protocol version 4, and the syncer version {version}" in exit.reason


def test_an_island_with_other_settings_is_refused_by_key():
    world = world_of()
    world.add_islands(1)
    ours = world.settings
    world.settings = copy.copy(ours)
    world.settings.shared = {**ours.shared, "method.outer_lr": "0.1"}
    stranger = Island(world, "island-1")
    world.settings = ours
    assert world.run().end.state == "finished"
    assert stranger.exit.failed
    assert (
        f"method.outer_lr=0.1, but the run has method.outer_lr={world.settings.method.outer_lr}" in stranger.exit.reason
    )


def test_a_syncer_does_not_take_an_island_that_has_seen_a_later_epoch():
    world = world_of()
    hello = Participant(world.settings, m.Hello("island-0", 1, 0, 2, 1, False, {}, ()), [0] * 24).connect(0, 0)
    assert world.coordinator.handle([Received(7, msgspec.structs.replace(hello, epoch=2))], 0) == [Disconnect(7)]
    assert not world.coordinator.membership.members


def test_a_silent_island_is_lost_at_the_heartbeat_deadline_and_can_come_back():
    world = world_of("failure.heartbeat_seconds=8")
    frozen, _ = world.add_islands()
    world.at(20, setattr, frozen, "frozen_until", 60)
    world.run()
    assert losses(world) == [("island-0", "silent for 8 s")]
    assert world.recorded("island_lost")[0]["time"] == pytest.approx(28, abs=1.1)
    assert world.recorded("round")[-1]["islands"] == ["island-0", "island-1"]


def test_a_stuck_step_loop_is_lost_although_its_heartbeat_goes_on():
    world = world_of("method=streaming", "failure.progress_seconds=50")
    stuck, _ = world.add_islands()
    world.at(20, setattr, stuck, "stuck", True)
    assert world.run().end.state == "finished"
    assert losses(world) == [("island-0", "no progress for 50 s")]


def test_a_long_compile_is_not_death_but_the_startup_deadline_is():
    world = world_of("method=streaming", "topology.count=3", "failure.startup_seconds=500")
    world.add_islands(1)
    world.at(400, Island, world, "island-1")
    assert world.run().end.state == "finished"
    assert losses(world) == [("island-2", "it did not start within 500 s")]


def test_the_run_fails_when_a_quorum_stays_away():
    world = world_of("failure.quorum=2", "failure.outage_seconds=40")
    victim, survivor = world.add_islands()
    world.at(20, victim.kill)
    world.run(until=59)
    assert world.end is None
    assert "fewer than 2 islands were connected for 40 s" in world.run(until=63).end.reason
    assert survivor.exit


def test_on_a_cluster_it_also_waits_for_islands_that_are_queued_again():
    world = world_of("platform=slurm", "platform.queue_seconds=600")
    for island in world.add_islands():
        world.at(20, island.kill)
    assert world.run(until=915).end is None
    assert "connected for 900 s" in world.run(until=925).end.reason


def test_strict_fails_at_the_first_fault():
    world = world_of("failure=strict")
    world.at(20, world.add_islands()[0].kill)
    assert world.run(until=23).end.state == "failed"
    assert "island-0 was lost" in world.end.reason


def test_a_bad_contribution_resets_its_island_which_then_carries_on():
    world = world_of()
    sick, _ = world.add_islands()
    world.at(20, setattr, sick, "poisoned", True)
    assert world.run().end.state == "finished"
    assert [island for island, _ in losses(world)] == ["island-0"]
    assert "island-0" in world.recorded("round")[-1]["islands"]


@pytest.mark.parametrize(("sick", "state"), [(1, "finished"), (2, "failed")])
def test_islands_that_keep_diverging_are_dropped(sick, state):
    world = world_of("failure.max_resets=2", "failure.max_rollbacks=0")
    world.poison_lasts = True
    islands = world.add_islands()[:sick]
    for island in islands:
        world.at(20, setattr, island, "poisoned", True)
    assert world.run().end.state == state
    assert len(losses(world)) == 3 * sick
    assert all("diverged" in island.exit.reason for island in islands)


@pytest.mark.parametrize("method", ["decoupled", "streaming"])
def test_a_corrupt_anchor_is_noticed_and_replaced(method):
    world = world_of(f"method={method}")
    island, _ = world.add_islands()
    world.at(20, island.flip_a_bit, 3)
    world.run()
    assert [event["fragment"] for event in world.recorded("anchor_mismatch")] == [3]
    assert island.anchors == world.model
    assert losses(world) == []


def test_an_earlier_incarnation_cannot_displace_a_later_one():
    world = world_of()
    first, _ = world.add_islands()
    world.at(10, first.kill)
    world.at(12, Island, world, "island-0")
    world.run(until=20)
    actions = world.coordinator.handle([Received(999, first.protocol.connect(50, age=0))], world.now)
    assert [type(action).__name__ for action in actions] == ["Disconnect"]
    assert world.coordinator.membership.named("island-0").connection != 999


def test_an_island_ignores_an_earlier_connection_and_an_earlier_epoch():
    participant = Participant(world_of().settings, m.Hello("island-0", 1, 0, 2, 1, False, {}, ()), [0] * 24)
    participant.connect(0, age=0)
    participant.receive(0, m.Welcome(epoch=2, protocol=m.PROTOCOL_VERSION))
    assert participant.receive(0, m.Fetch(0, (0,)))
    participant.connect(1, age=0)
    assert participant.receive(0, m.Fetch(0, (0,))) == []
    participant.receive(1, m.Welcome(epoch=1, protocol=m.PROTOCOL_VERSION))
    assert participant.receive(1, m.Fetch(0, (0,))) == []
    assert participant.receive(1, m.Exit(failed=False, reason="over")) == []
