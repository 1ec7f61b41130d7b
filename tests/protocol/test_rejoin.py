"""Where an island that is behind gets each fragment from. An update is 0.13 of an exact copy here."""

import pytest

from support.specs import long_period_spec
from support.world import Island, World


def rejoined(away, *overrides, payload_seconds=0.0, before=lambda _island: None, **settings):
    """The event of an island that is killed after ten cycles of 24 s."""
    world = World(long_period_spec("topology.count=2", "train.batch_size=2", "train.steps=500", *overrides))
    _, victim = world.add_islands()
    world.run(until=240.5)
    before(victim)
    victim.kill()
    world.run(until=world.now + away)
    (island := Island(world, victim.name, **settings)).payload_seconds = payload_seconds
    assert world.run().end.state == "finished"
    assert island.anchors == world.model
    return world.recorded("island_joined")[-1]


@pytest.mark.parametrize("away", [5, 60, 150])
def test_a_restart_in_place_takes_only_the_updates_that_it_missed(away):
    fetched = rejoined(away, in_place=True)["fetched"]
    assert fetched == {"disk": 24, "checkpoint": 0, "copies": 0, "updates": pytest.approx(away, abs=2)}


def test_an_exact_copy_is_taken_once_the_updates_would_be_larger():
    assert rejoined(200, in_place=True)["fetched"] == {"disk": 0, "checkpoint": 0, "copies": 24, "updates": 0}


def test_a_saved_anchor_with_a_wrong_bit_is_replaced():
    def damage(island):
        revision, value, _ = island.disk[3]
        island.disk[3] = revision, value ^ 1, True

    assert rejoined(5, before=damage, in_place=True)["fetched"]["copies"] == 1


@pytest.mark.parametrize(("read_seconds", "least", "most"), [(0.05, 20, 24), (50, 0, 0)])
def test_a_new_island_takes_more_from_the_faster_of_the_checkpoint_and_the_link(read_seconds, least, most):
    event = rejoined(5, "checkpoint.every_seconds=10", payload_seconds=0.3, read_seconds=read_seconds)
    assert least <= event["fetched"]["checkpoint"] <= most
    assert event["time"] < 245.5 + 15  # a slow read holds nothing up


def test_the_log_is_short_again_once_nobody_is_away():
    world = World(long_period_spec("topology.count=2", "train.batch_size=2", "train.steps=900"))
    _, victim = world.add_islands()
    world.at(100, victim.kill)
    world.at(200, lambda: Island(world, victim.name, in_place=True))
    lengths = [max(map(len, world.run(until=time).shards[0]._log.values())) for time in (99, 199, 230)]
    assert lengths == [2, 7, 2]


def test_saved_anchors_never_become_the_global_model():
    world = World(long_period_spec("topology.count=2", "train.batch_size=2", "train.steps=200"))
    islands = world.add_islands()
    world.run(until=55).kill_everything()
    world.start_syncer()
    for each in islands:
        Island(world, each.name, in_place=True)
    began = world.run().recorded("training_began")[-1]
    assert (began["source"], began["round"]) == ("checkpoint", pytest.approx(30, abs=2))
