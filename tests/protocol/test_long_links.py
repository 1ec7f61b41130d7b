"""Rounds over long and narrow links, in virtual time: a step takes a second."""

import statistics

import pytest

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.actions import ActionQueue, LinkTimes
from diloco_cli.protocol.coordinator.global_model.rebuilding import Rebuilding
from diloco_cli.protocol.coordinator.global_model.shards import Shards
from diloco_cli.protocol.coordinator.membership import Member
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.protocol.shard.shard import SyncerShard
from diloco_cli.protocol.state import RestoredState
from diloco_cli.protocol.work_ledger import WorkLedger
from support.specs import long_period_spec
from support.world import Island, World


def world_of(round_trips, *overrides, steps=200):
    world = World(long_period_spec("topology.count=3", f"train.steps={steps}", "train.batch_size=2", *overrides))
    for index, round_trip in enumerate(round_trips):
        Island(world, f"island-{index}", latency=round_trip / 2).frozen_until = 5 + index / 3
    return world


def islands_per_round(world):
    return statistics.mean(len(round["islands"]) for round in world.recorded("round"))


def period(world, start, end):
    return 24 * (end - start) / sum(start < round["time"] <= end for round in world.recorded("round"))


def warnings(world):
    return [each["message"] for each in world.recorded("warning")]


@pytest.mark.parametrize("round_trips", [(1.5,) * 3, (3,) * 3, (0.05, 0.8, 2.5)], ids=str)
def test_every_island_is_merged_at_the_usual_period(round_trips):
    world = world_of(round_trips).run()
    assert islands_per_round(world) > 2.95
    assert period(world, 50, 150) == pytest.approx(24, rel=0.05)
    assert world.recorded("schedule")[-1]["overlap"] == pytest.approx(2 + max(round_trips), abs=1)
    assert (world.end.state, warnings(world), world.recorded("straggler")) == ("finished", [], [])


def test_when_the_delay_triples_little_is_lost_and_nobody_is_excluded():
    world = world_of((0.05, 0.8, 2.5), "failure.stragglers.escalate_seconds=5")
    for island in world.islands.values():
        world.at(80, setattr, island, "latency", 3 * island.latency)
    assert islands_per_round(world.run()) > 2.93
    findings = {(each["action"], each["cause"]) for each in world.recorded("straggler")}
    assert findings - {("recover", "network")} == {("report", "network")}


def test_a_narrow_link_stretches_the_period_until_it_recovers():
    world = world_of((0.1, 0.1, 1), steps=400)
    for time, seconds in ((20, 2), (220, 0.1)):
        world.at(time, setattr, world.islands["island-2"], "payload_seconds", seconds)
    assert islands_per_round(world.run()) > 2.95
    assert (period(world, 100, 200), period(world, 260, 360)) == pytest.approx((60, 24), rel=0.1)
    assert max(each["period"] for each in world.recorded("schedule")) == pytest.approx(60, rel=0.1)


def test_a_round_trip_of_more_than_a_period_stretches_it_too():
    world = world_of((8,) * 3, "method.period=6", "method.fragments=6", "failure.heartbeat_seconds=60").run()
    assert islands_per_round(world) > 2.9
    assert world.recorded("schedule")[-1]["period"] == pytest.approx(16, rel=0.25)


@pytest.mark.parametrize(
    ("round_trips", "payload_seconds", "overrides", "advice"),
    [
        ((3,) * 3, 0, ["method.overlap=2"], "that method.overlap=2 allows. Use method.overlap=auto"),
        ((0.1,) * 3, 3, ["method.overlap=2"], "steps. Use method.overlap=auto"),
        ((0.1,) * 3, 3, ["failure.max_unsynced_periods=2"], "Compress more, or raise method.period"),
        ((0.1,) * 3, 0, ["method.grace=0"], "Raise method.grace"),
    ],
)
def test_a_run_that_loses_work_says_why_once(round_trips, payload_seconds, overrides, advice):
    world = world_of(round_trips, *overrides, steps=9999)
    world.at(10, setattr, world.islands["island-2"], "payload_seconds", payload_seconds)
    (warning,) = warnings(world.run(until=300))
    assert advice in warning


def test_one_lost_island_raises_no_warning_and_many_do():
    def killing(*times):
        world = world_of((0.1,) * 3, steps=9999)
        for time in times:
            world.at(time, lambda: (world.islands["island-2"].kill(), world.after(1, Island, world, "island-2")))
        return warnings(world.run(until=140))

    assert killing(60) == []
    assert "islands are being lost" in killing(*range(15, 140, 15))[0]


@pytest.mark.parametrize(("share", "steps"), [(0, 20), (0.5, 24)])
def test_progress_that_is_kept_counts_in_the_next_contribution(share, steps):
    rounds = world_of((3,) * 3, f"method.keep_progress={share}", steps=100).run().recorded("round")
    assert statistics.mean(round["steps"][0] for round in rounds[30:70]) == pytest.approx(steps, abs=1)


@pytest.mark.parametrize("is_measured", [False, True])
def test_a_copy_comes_from_the_best_connected_island_that_has_the_right_bits(is_measured):
    ours, other = m.Revision(m.INITIAL, 1), m.Revision(m.INITIAL, 2)
    settings, sent = ProtocolSettings(long_period_spec()), ActionQueue()
    (shards := Shards(settings, 1, 1, sent, 0, pytest.fail)).greet(9, SyncerShard(settings).connect())
    islands = {}
    for number, (anchor, round_trip, upload) in enumerate([(ours, 0.03, 1), (ours, 0.1, 0.4), (other, 0.001, 0.1)]):
        hello = m.Hello(
            f"island-{number}", 1, 0, 1, 1, False, {}, (anchor,), declared_upload=number if is_measured else upload
        )
        islands[Member(hello, number, sent, 0, 0, 0, 0, link=LinkTimes(round_trip, upload * is_measured))] = [anchor]
    Rebuilding(1, RestoredState(), shards, in_transit=2).advance(islands)
    assert [(each.connection, each.message) for each in sent] == [(1, m.Fetch(0, shards=(0,)))]


def test_each_token_is_settled_once_for_each_fragment():
    ledger = WorkLedger(2)
    for island in "ab":
        ledger.trained(island, 100)
    assert ledger.settle(0, ["a"]) == (50, {"b": 50})
    ledger.trained("b", 20)
    assert ledger.settle(1, ["a", "b"]) == (110, {})
    assert (ledger.write_off("a"), ledger.write_off("b"), ledger.write_off("b")) == (0, 10, 0)
