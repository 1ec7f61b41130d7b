"""What is particular to a syncer whose shards are apart from it."""

import itertools
import math

import pytest

from diloco_cli.protocol import actions as act
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.protocol.shard import messages as sm
from diloco_cli.protocol.shard.jobs import HeldRows, JobDone, MergeJob, MergeResult, SaveJob
from diloco_cli.protocol.shard.shard import SyncerShard
from support.sharded_world import ShardedWorld
from support.specs import long_period_spec
from support.world import World, pack


def world_of(*overrides, kind=ShardedWorld):
    spec = long_period_spec(
        "topology.count=2", "train.batch_size=2", "train.steps=150", "method.fragments=6", *overrides
    )
    (world := kind(spec)).add_islands()
    return world


def longest_pause(island):
    return max(b - a for a, b in itertools.pairwise(island.step_times))


def momenta(world):
    return [shard.rows(index).outer_state for shard in world.shards for index in range(6)]


def test_a_lost_shard_is_rebuilt_alone_while_islands_keep_stepping():
    world = world_of().run(until=85)
    before, world.loads = momenta(world), []
    world.kill_shard(1)
    world.run(until=88).start_shard(1)
    while len(world.recorded("training_began")) < 2:
        world.run(until=world.now + 0.01)
    saved = [world.saved_rows[max(world.checkpoints), index, 1].outer_state for index in range(6)]
    assert momenta(world) == before[:6] + saved + before[12:] != before
    assert world.coordinator.replication.rebuilding.momentum[1] == dict(enumerate(saved))
    assert {shard for shard, _ in world.loads} == {1}
    assert world.run().end.state == "finished"
    assert [event["shard"] for event in world.recorded("shard_lost")] == ["shard-1"]
    assert not world.recorded("island_lost")
    assert all(longest_pause(island) < 1.06 for island in world.islands.values())


def test_a_new_coordinator_moves_no_rows_and_loses_no_momentum():
    world = world_of().run(until=85)
    world.loads = []
    world.kill_syncer()
    world.run(until=90).start_syncer()
    assert world.run().end.state == "finished"
    assert world.loads == []


def test_a_rollback_takes_every_shard_back_to_the_checkpoint():
    world = world_of("train.steps=300")
    world.loss_of = lambda *_: 9.0 if world.now > 150 and world.epoch == 1 else 1.0
    while len(world.recorded("training_began")) < 2:
        world.run(until=world.now + 0.05)
    assert world.recorded("rollback")
    assert world.model == [world.saved_value(max(world.checkpoints), index) for index in range(6)]
    assert world.run().end.state == "finished"


def test_a_shard_that_stays_away_ends_the_run_by_name():
    world = world_of("failure.startup_seconds=50", "failure.outage_seconds=40").run(until=20)
    world.kill_shard(2)
    assert world.run(until=75).end == act.End("failed", "shard-2 did not connect for 50 s")


def test_failure_syncer_stop_covers_a_shard():
    world = world_of("failure.syncer=stop").run(until=20)
    world.kill_shard(0)
    assert "shard-0 was lost (closed), and failure.syncer is stop" in world.run().end.reason


@pytest.mark.parametrize(("stuck", "reason"), [("beat", "silent for 20 s"), ("reach_shard", "no progress for 30 s")])
def test_a_shard_that_is_silent_or_stuck_is_given_up(stuck, reason):
    world = world_of("failure.progress_seconds=30").run(until=20)
    working, frozen = getattr(world, "report" if stuck == "beat" else stuck), world.links[1]
    setattr(world, working.__name__, lambda link, event: None if link is frozen else working(link, event))
    assert [(each["shard"], each["reason"]) for each in world.run().recorded("shard_lost")] == [("shard-1", reason)]
    assert world.end.state == "finished"


def test_a_shard_whose_save_hangs_is_told_to_exit_though_it_goes_on_merging():
    world, exits = world_of("failure.progress_seconds=30").run(until=20), []
    reach, stuck = world.reach_shard, world.links[1]

    def without_saves(link, event):
        exits.extend([event] * isinstance(event, m.Exit))
        return None if link is stuck and isinstance(event, sm.SaveRows) else reach(link, event)

    world.reach_shard = without_saves
    assert world.run().recorded("shard_lost")[0]["time"] == pytest.approx(60, abs=2)
    assert exits == [m.Exit(True, "no progress for 30 s")]


def test_nothing_of_a_checkpoint_reaches_a_new_island_until_all_of_it_has_loaded():
    world = world_of(kind=World).run(until=50)
    world.kill_everything()
    world.seconds_for = lambda job: 5 if getattr(job, "fragment", None) == 5 else 0.01
    world.start_syncer()
    islands = world.add_islands()
    assert len(world.run(until=54).coordinator.replication.fragments) == 5
    assert {revision.version for island in islands for revision in island.protocol.anchors} == {m.INITIAL}
    assert world.run().end.state == "finished"


def test_an_older_process_of_a_shard_is_sent_away():
    world = world_of().run(until=5)
    older = SyncerShard(world.settings, 1, incarnation=0, address="old").connect()
    *_, sent, closed = world.coordinator.handle([act.Received(999, older)], world.now)
    assert (sent.message, closed) == (
        m.Exit(True, "refused: a newer process, at shard-1, is shard-1"),
        act.Disconnect(999),
    )


@pytest.mark.parametrize(
    ("kind", "peak", "reason"),
    [
        (m.Copy, math.inf, "a copy of fragment 0 that is not finite"),
        (m.Contribution, math.nan, "a change of nan"),
        (m.Contribution, 1e6, "a change of 1e+06"),
    ],
)
def test_what_a_shard_finds_in_a_payload_counts_whatever_its_header_says(kind, peak, reason):
    world = world_of()
    reach = world.reach_shard

    def with_peak(link, event):
        if isinstance(event, act.RowsReceived) and isinstance(event.message, kind) and link.index == 2:
            event = act.RowsReceived(event.connection, event.message, peak)
        reach(link, event)

    world.reach_shard = with_peak
    first, *_ = world.run(until=10).recorded("faulty_island") + world.recorded("island_lost")
    assert reason in first["reason"]
    assert not world.recorded("round")


def test_a_copy_with_other_bits_than_it_names_is_not_adopted():
    world = world_of(kind=World)
    load = world.do
    world.do = lambda job, shard: JobDone(job, HeldRows(pack(99), 99)) if world.now < 0.1 else load(job, shard)
    assert world.run().end.state == "finished"
    assert "does not match its checksum" in world.recorded("island_lost")[0]["reason"]


def test_a_snapshot_is_of_one_moment_and_merges_stay_only_a_little_ahead_of_a_slow_disk():
    shard = SyncerShard(ProtocolSettings(long_period_spec("method.fragments=4")))
    for index in range(4):
        (job,) = shard.handle(sm.Adopt(index, m.INITIAL, False, None, None))
        shard.handle(JobDone(job, HeldRows(pack(index), index)))

    def merge(round, job=None):
        for each in [job] if job else shard.handle(sm.MergeRound(m.Version(1, round), (), ())):
            shard.handle(JobDone(each, MergeResult(HeldRows(pack(9), 9), pack(0), sm.MergeSums())))
            return shard.handle(sm.Publish(0)) == []
        return False

    (saving,) = [job for part in range(4) for job in shard.handle(sm.SaveRows("1-1", part, (part,)))]
    assert [merge(0), merge(1), merge(2)] == [True, True, False]
    saved = [saving]
    _, saving, waiting = shard.handle(JobDone(saving, None))
    assert isinstance(waiting, MergeJob)
    assert merge(2, waiting)
    while saving:
        saved.append(saving)
        saving = next((each for each in shard.handle(JobDone(saving, None)) if isinstance(each, SaveJob)), None)
    assert [rows.checksum for job in saved for rows in job.fragments.values()] == [0, 1, 2, 3]
