import msgspec
import pytest

from diloco_cli.store.files.location import Disk
from diloco_cli.store.history import digest
from diloco_cli.store.history.digest import RunFollower
from support.made_up import MadeUpRun


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Its digest is from the middle of an outage."""
    monkeypatch.setattr(digest, "EVENTS_PER_DIGEST", 1000)
    run = MadeUpRun(tmp_path, "topology.count=2")
    for _ in range(5):
        run.train(100, busy=0.9)
        run.record("checkpoint", name="1-1", round=run.steps - 3, tokens=16 * run.steps)
    run.kill("island-1", restart_in=5)
    run.train(3, ["island-0"])
    RunFollower(run.save(), run.spec)
    run.train(7, ["island-0"])
    run.record("training_began", epoch=2, source="checkpoint", round=297, tokens=16 * 300)
    run.slot("island-1")
    run.train(10)
    return run.save("finished")


def test_with_a_digest_only_the_rest_is_read_and_the_result_is_the_same(run, monkeypatch):
    read, sizes = Disk.read, []
    monkeypatch.setattr(
        Disk, "read", lambda *given: sizes.append(len(content := read(*given) or b"")) or content or None
    )
    quick = RunFollower(run, run.spec).timeline
    assert sum(sizes) < sum(run.events.entries().values()) / 5
    run.digests.remove()
    assert quick == RunFollower(run, run.spec).timeline
    assert quick.progress.kept_share == pytest.approx(0.58, abs=0.005)  # 213 of 520 rounds were rolled back


@pytest.mark.parametrize("victim", ["digests/progress.json", "events/test.000000.jsonl"])
def test_a_digest_that_does_not_fit_is_not_used(run, victim):
    (run.path / victim).write((run.path / victim).read()[:9000])
    found = RunFollower(run, run.spec).timeline
    run.digests.remove()
    assert found == RunFollower(run, run.spec).timeline


def test_it_does_not_grow_with_the_rounds(run):
    run.train(6000)
    run.record("checkpoint", name="2-1", round=run.steps, tokens=0)
    assert len(msgspec.json.encode(RunFollower(run.save(), run.spec).timeline)) < 20_000
