import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from diloco_cli.algorithm.fragments import Layout, Tensor
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.actions import BeginCheckpoint, FinishCheckpoint
from diloco_cli.protocol.state import CoordinatorState
from diloco_cli.store.checkpointing.checkpoints import Checkpoints
from diloco_cli.store.leader_lease import Superseded
from diloco_cli.syncer import checkpoint_writer
from diloco_cli.syncer.merger import Merger
from support.specs import make_spec

LAYOUT = Layout([Tensor("weights", (4, 64), is_embedding=False)], 4)


class Syncer:
    """Each fragment holds the number of its version."""

    def __init__(self, path, keep=2):
        self.checkpoints, self.leadership, self.copies = Checkpoints(path), mock.Mock(), {}
        self.outer = Merger(LAYOUT, make_spec("compression=none"), threads=1)
        self.saver = checkpoint_writer.CheckpointWriter(
            self.checkpoints,
            make_spec(f"checkpoint.keep={keep}").checkpoint,
            LAYOUT,
            self.outer,
            self.copies.__getitem__,
            self.leadership,
        )
        for round in range(4):
            self.merge(round)

    def merge(self, round):
        self.saver.wait_for_memory()
        values = np.full(LAYOUT.size, round, np.float32)
        self.outer.momentum[round % 4] = -values
        self.copies[round % 4] = m.Copy(round % 4, m.Revision(m.Version(1, round), 0), payload=values.data.cast("B"))

    def save(self, name, memory=CoordinatorState()):  # noqa: B008
        self.saver.begin(BeginCheckpoint(name, 0, None))
        return self.saver.finish(FinishCheckpoint(name, memory, ())).result()


def test_retention_keeps_the_newest_and_clears_leftovers_but_reading_deletes_nothing(tmp_path):
    syncer = Syncer(tmp_path)
    (tmp_path / "1-0/syncer-0.orbax-checkpoint-tmp").mkdir(parents=True)
    assert syncer.checkpoints.complete() == {}
    assert (tmp_path / "1-0").exists()
    for name in ("1-1", "1-2", "1-3"):
        assert syncer.save(name).error is None
    syncer.save("1-4", memory=None)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1-2", "1-3"]


def test_a_superseded_syncer_publishes_and_deletes_nothing(tmp_path):
    syncer = Syncer(tmp_path, keep=1)
    syncer.save("1-1")
    syncer.leadership.confirm.side_effect = Superseded
    with pytest.raises(Superseded):
        syncer.save("1-2")
    assert list(syncer.checkpoints.complete()) == ["1-1"]


def test_a_snapshot_is_of_one_moment_and_merges_stay_only_a_little_ahead_of_a_slow_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_writer, "PART_BYTES", 1)
    syncer, disk_is_free, writing = Syncer(tmp_path), threading.Event(), threading.Event()
    save = syncer.checkpoints.save
    syncer.checkpoints.save = lambda *arguments: (writing.set(), disk_is_free.wait(), save(*arguments))
    syncer.saver.begin(BeginCheckpoint("1-1", 4, tuple(syncer.copies.values())))
    writing.wait()
    syncer.merge(4)
    syncer.merge(5)
    with ThreadPoolExecutor() as pool:
        held_up = pool.submit(syncer.merge, 6)
        with pytest.raises(TimeoutError):
            held_up.result(0.1)
        disk_is_free.set()
    syncer.saver.finish(FinishCheckpoint("1-1", CoordinatorState(), ())).result()
    states = syncer.checkpoints.load_fragments("1-1", syncer.checkpoints.complete()["1-1"])
    assert [(state.values[0], state.momentum[0]) for state in states] == [(n, -n) for n in range(4)]
