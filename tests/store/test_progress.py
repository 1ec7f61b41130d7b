import pytest

from diloco_cli.store.history.digest import RunFollower
from diloco_cli.store.history.progress import Progress
from support.made_up import MadeUpRun


def kept_share(run):
    progress = Progress.of(run.spec)
    for event in run.recorded:
        progress.add(event)
    return progress.summary()["kept_share"]


@pytest.fixture
def run(tmp_path):
    run = MadeUpRun(tmp_path, "topology.count=2", "method.fragments=2")
    assert kept_share(run) is None
    run.train(10)
    return run


def test_tokens_that_await_their_round_are_not_counted_as_lost(run):
    assert kept_share(run) == 1


def test_an_island_that_misses_a_round_loses_that_fragments_share(run):
    run.train(1)
    run.recorded[-2]["islands"], run.recorded[-2]["kept_seconds"] = ["island-0"], [1]
    assert kept_share(run) == pytest.approx(20 / 21)  # of 22 steps, each island has half of one outstanding


@pytest.mark.parametrize(("source", "expected"), [("islands", 20.5 / 21), ("cut", 1)])
def test_a_restart_loses_the_unmerged_steps_unless_a_snapshot_has_them(run, source, expected):
    run.record("island_started", island="island-1", pids=[])
    run.record("training_began", epoch=2, source=source, round=11, tokens=160)
    run.train(1)
    assert kept_share(run) == pytest.approx(expected)


def test_an_added_island_that_ends_while_no_syncer_is_there_stops_counting(run):
    run.record("island_joined", island="island-2", devices=1, extra=True, replaces=None, training=3)
    run.train(10, [*run.names, "island-2"])
    run.record("training_began", epoch=2, source="islands", round=21, tokens=400, connected=run.names)
    run.train(30)
    progress = RunFollower(run.save(), run.spec).progress
    assert [island.state for island in progress.islands.values()] == ["training", "training", "lost"]
    assert (progress.active_slots, progress.allocated) == (2, 2 * 50 + 10)
    assert progress.goodput == pytest.approx(1)


def test_rounds_that_a_resume_rolls_back_are_lost(run):
    run.record("training_began", epoch=2, source="checkpoint", round=6, tokens=80)
    assert kept_share(run) == pytest.approx(9 / 19)


@pytest.mark.parametrize(("end", "is_on_purpose"), [("finished", True), ("stopped", True), ("failed", False)])
def test_steps_that_the_user_discards_with_an_earlier_checkpoint_do_not_count(run, end, is_on_purpose):
    run.record("checkpoint", name="first", round=11, tokens=160)
    run.train(30)
    run.record("checkpoint", name="last", round=41, tokens=640)
    run.record("run_end", state=end, reason="as the test says")
    run.launch()
    run.steps = 10
    run.record("training_began", epoch=2, source="checkpoint", round=11, tokens=160)
    for name in run.names:
        run.slot(name)
    run.train(10)
    summary = RunFollower(run.save(), run.spec).timeline.summary()
    expected = (1, 1) if is_on_purpose else (0.4, 0.4)
    assert (summary["kept_share"], summary["goodput"]) == pytest.approx(expected, abs=0.02)
