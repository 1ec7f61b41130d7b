"""Checkpoints and the model's hash, from shards in any number."""

import itertools
import json
import tarfile
from unittest import mock

import numpy as np
import pytest

from diloco_cli.algorithm.fragments import FragmentState, Layout, Tensor
from diloco_cli.algorithm.payloads import Payloads
from diloco_cli.errors import InputError
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.actions import FinishCheckpoint
from diloco_cli.protocol.shard.jobs import HeldRows, LoadJob, SaveJob
from diloco_cli.protocol.shard.messages import SavedFragment
from diloco_cli.protocol.state import CoordinatorState
from diloco_cli.store.checkpointing.checkpoints import Checkpoints
from diloco_cli.store.checkpointing.recovery import Recovery
from diloco_cli.store.checkpointing.saved_model import SavedModel, model_hash
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.leader_lease import Superseded
from diloco_cli.syncer import global_model
from diloco_cli.syncer.fused_kernel import checksum_of
from diloco_cli.syncer.shard_work import ShardWork
from support.specs import make_spec
from support.stored import FIXTURES

LAYOUT = Layout([Tensor("wide", (3, 11, 64), False), Tensor("narrow", (70, 48), True), Tensor("norm", (64,), False)], 2)
SPEC = make_spec("checkpoint.keep=2")
WHOLE = Payloads.of(SPEC, LAYOUT)
STATES = [FragmentState(*each) for each in np.random.default_rng(0).normal(size=(2, 3, LAYOUT.size)).astype(np.float32)]
REVISIONS = tuple(m.Revision(m.Version(1, i), checksum_of(each.values.data)) for i, each in enumerate(STATES))


def rows_of(state, portion):
    values, *outer = (np.concatenate([each[place] for place in WHOLE.portion.places(portion)]) for each in state)
    return HeldRows(values.data.cast("B"), 0, tuple(outer))


def save(checkpoints, name, shards=1, state=CoordinatorState(), leadership=None):  # noqa: B008
    split = WHOLE.by_shard(shards)
    for (index, own), part in itertools.product(enumerate(split), range(2)):
        work = ShardWork(SPEC, checkpoints, own, index if shards > 1 else None)
        assert work.do(SaveJob(name, part, {part: rows_of(STATES[part], own.portion)})) is None
    saved, portions = FinishCheckpoint(name, state, (), ((0,), (1,)), REVISIONS), [each.portion for each in split]
    return global_model.publish(saved, portions, checkpoints, SPEC.checkpoint, leadership or mock.Mock())


def load(checkpoints, name, own, fragment=1, values=None):
    return ShardWork(SPEC, checkpoints, own).do(LoadJob(fragment, m.INITIAL, SavedFragment(name, m.INITIAL), values))


@pytest.mark.parametrize("saved_by", [1, 3])
def test_any_number_of_shards_loads_what_any_number_has_saved(saved_by, tmp_path):
    checkpoints = Checkpoints((run := RunDirectory(tmp_path)).checkpoints)
    assert save(checkpoints, "1-1", saved_by).error is None
    np.testing.assert_equal(SavedModel(run).parameters(), LAYOUT.assemble([each.values for each in STATES]))
    for count in 1, 2, 3:
        loaded = [(load(checkpoints, "1-1", own), rows_of(STATES[1], own.portion)) for own in WHOLE.by_shard(count)]
        assert sum(rows.checksum for rows, _ in loaded) % 2**32 == REVISIONS[1].checksum
        for rows, expected in loaded:
            np.testing.assert_equal(
                (bytes(rows.values), rows.outer_state), (bytes(expected.values), expected.outer_state)
            )


def test_a_shard_takes_an_islands_values_with_the_checkpoints_momentum(tmp_path):
    save(checkpoints := Checkpoints(tmp_path), "1-1", shards=2)
    newer = rows_of(STATES[0], (own := WHOLE.by_shard(2)[1]).portion).values
    rows = load(checkpoints, "1-1", own, values=newer)
    assert bytes(rows.values) == bytes(newer)
    np.testing.assert_equal(rows.outer_state, rows_of(STATES[1], own.portion).outer_state)


def test_a_shard_finds_damage_in_its_own_rows_and_the_next_epoch_goes_back(tmp_path):
    run, (first, second) = RunDirectory(tmp_path), WHOLE.by_shard(2)
    checkpoints, recovery = Checkpoints(run.checkpoints), Recovery(run)
    for name in "1-1", "1-2":
        save(checkpoints, name, shards=2)
    file = max(tmp_path.glob("checkpoints/1-2/syncer-1-shard-1/**/d/*"), key=lambda each: each.stat().st_size)
    file.write_bytes(file.read_bytes()[::-1])
    assert recovery.starting_point_for_shards(None).checkpoint == "1-2"
    assert isinstance(load(checkpoints, "1-2", first), HeldRows)
    damage = load(checkpoints, "1-2", second)
    assert "syncer-1-shard-1" in damage
    assert recovery.starting_point_for_shards(damage).checkpoint == "1-1"
    with pytest.raises(InputError, match=r"1-1 is damaged \(other bits\)"):
        recovery.starting_point_for_shards("other bits")


@pytest.mark.parametrize("count", [1, 3])
def test_the_hash_does_not_depend_on_the_shards(count, monkeypatch):
    monkeypatch.setattr(global_model, "_CHUNK_VALUES", 100)
    portions = [each.portion for each in WHOLE.by_shard(count)]
    shards = [mock.Mock(rows=[rows_of(state, each) for state in STATES].__getitem__) for each in portions]
    chunks = list(map(global_model.model_chunks, shards, portions))
    expected = model_hash(LAYOUT.by_tensor([each.values for each in STATES]))
    assert global_model.hash_of_shards(portions, lambda shard: next(chunks[shard])) == expected


def test_retention_keeps_the_newest_and_clears_leftovers_but_reading_deletes_nothing(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    (tmp_path / "1-0/syncer-0.orbax-checkpoint-tmp").mkdir(parents=True)
    assert checkpoints.complete() == {}
    assert (tmp_path / "1-0").exists()
    for name in ("1-1", "1-2", "1-3"):
        assert save(checkpoints, name).error is None
    save(checkpoints, "1-4", state=None)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1-2", "1-3"]


def test_a_superseded_syncer_publishes_and_deletes_nothing(tmp_path):
    for name in "1-1", "1-2":
        save(checkpoints := Checkpoints(tmp_path), name)
    with pytest.raises(Superseded):
        save(checkpoints, "1-3", leadership=mock.Mock(confirm=mock.Mock(side_effect=Superseded)))
    assert list(checkpoints.complete()) == ["1-1", "1-2"]


def test_a_checkpoint_of_the_first_release_loads_into_shards_unless_it_has_other_bits(tmp_path):
    with tarfile.open(min(FIXTURES.glob("*.tar.xz"))) as archive:
        archive.extractall(tmp_path, filter="data")
    run = RunDirectory(tmp_path / "sweep/0")
    spec, recovery = run.read_spec(), Recovery(run)
    name, manifest, *_ = recovery.starting_point()
    shards = Payloads.of(spec, Layout.of(spec.weights(), spec.method.fragments)).by_shard(2)
    loaded = [load(Checkpoints(run.checkpoints), name, own) for own in shards]
    assert sum(rows.checksum for rows in loaded) % 2**32 == manifest.revisions[1].checksum
    (file,) = tmp_path.glob("sweep/0/checkpoints/*/manifest.json")
    fields = json.loads(file.read_text())
    fields["stamps"][1][1] ^= 1
    file.write_text(json.dumps(fields))
    with pytest.raises(InputError, match="fragment 1 does not match its checksum"):
        recovery.starting_point()
