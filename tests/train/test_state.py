import functools

import jax
import numpy as np
import pytest

from diloco_cli.algorithm.lr_schedule import learning_rates
from diloco_cli.errors import StorageError
from diloco_cli.spec.hardware import Chip
from support.islands import figures, make_train_state, step
from support.specs import MICRO, make_spec

BATCHES = np.random.default_rng(0).integers(0, 256, (3, 8, 33), dtype=np.int32)
FSDP_TP = ("topology.devices=4", "mesh.fsdp=2", "mesh.tensor=2")


@functools.cache
def trained(*overrides):
    """A trainer after three steps, its parameters before them, and the steps' metrics."""
    spec = make_spec(*MICRO, "train.batch_size=8", *overrides)
    train_state = make_train_state(spec)
    before = jax.tree.map(np.array, train_state.params)
    return train_state, before, np.array([figures(step(train_state, batch, 1e-3)) for batch in BATCHES])


def share_on_one_device(array):
    return array.addressable_shards[0].data.size / array.size


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param(FSDP_TP, marks=pytest.mark.slow),
        pytest.param(
            ("topology.devices=8", "mesh.data=2", "mesh.tensor=2", "train.microbatches=2"), marks=pytest.mark.slow
        ),
        ("train.microbatches=4",),
        pytest.param(("model.scan=false",), marks=pytest.mark.slow),
    ],
    ids=" ".join,
)
def test_losses_and_gradient_norms_match_one_plain_device(overrides):
    np.testing.assert_allclose(trained(*overrides)[2], trained()[2], rtol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("optimizer", "moments"), [("adamw", 2 * 8), ("muon", 7 + 2)])
def test_parameters_and_optimizer_state_are_sharded(optimizer, moments):
    train_state, _, metrics = trained(*FSDP_TP, f"optimizer={optimizer}")
    matrices = [weight.name for weight in train_state.programs.abstract_model.weights if weight.is_matrix]
    assert [share_on_one_device(train_state.params[name]) for name in matrices] == [1 / 4] * 8
    large_state = [leaf for leaf in jax.tree.leaves(train_state.optimizer_state) if leaf.size > 1000]
    assert [share_on_one_device(leaf) for leaf in large_state] == [1 / 4] * moments
    assert np.isfinite(metrics).all()


@pytest.mark.slow
def test_muon_takes_orthogonal_steps_in_each_layer_and_adamw_does_not():
    def spread(*overrides):
        train_state, before, _ = trained(*overrides)
        singular = np.linalg.svd(train_state.params["layers.up"] - before["layers.up"], compute_uv=False)
        return (singular[:, 0] / np.median(singular, axis=1)).max()

    assert spread(*FSDP_TP, "optimizer=muon") < 1.6 < spread("optimizer=adamw")


@pytest.mark.slow
def test_bfloat16_compute_keeps_float32_weights():
    train_state, _, metrics = trained("train.compute_dtype=bfloat16")
    assert {str(leaf.dtype) for leaf in jax.tree.leaves(train_state.params)} == {"float32"}
    assert 1e-5 < np.abs(metrics[:, 0] - trained()[2][:, 0]).max() < 0.05


@pytest.mark.slow
def test_bfloat16_optimizer_state_is_half_as_large_and_takes_nearly_the_same_steps():
    (halved, before, _), whole = trained("optimizer.state_dtype=bfloat16"), trained()[0]
    sizes = [sum(leaf.nbytes for leaf in jax.tree.leaves(each.optimizer_state)) for each in (halved, whole)]
    assert sizes[0] / sizes[1] == pytest.approx(0.5, abs=0.03)
    ours, theirs = (each.params["layers.up"] - before["layers.up"] for each in (halved, whole))
    assert 0 < np.linalg.norm(ours - theirs) < 0.01 * np.linalg.norm(theirs)


@pytest.mark.parametrize("overrides", [FSDP_TP, ("optimizer.state_dtype=bfloat16",)], ids=" ".join)
def test_a_snapshot_in_a_file_outlasts_the_next_step_and_leaves_nothing(overrides, tmp_path, monkeypatch):
    train_state = make_train_state(make_spec(*MICRO, "train.batch_size=8", *overrides))
    step(train_state, BATCHES[0], 1e-3)
    in_memory = train_state.snapshot(with_params=True)
    monkeypatch.setattr(Chip, "spills", lambda *_: True)
    with pytest.raises(StorageError, match="missing"):
        train_state.snapshot(True, tmp_path / "missing")
    spilled = train_state.snapshot(True, tmp_path)
    step(train_state, BATCHES[1], 1e-3)
    with spilled.reading:
        jax.tree.map(np.testing.assert_array_equal, spilled.arrays, in_memory.arrays)
    assert all(spilled.are_finite)
    assert list(tmp_path.iterdir()) == []


def test_a_snapshot_is_in_the_hosts_memory():
    kinds = {array.sharding.memory_kind for array in trained(*FSDP_TP)[0].snapshot(with_params=True).arrays.values()}
    assert kinds == {"pinned_host"}


def test_gradients_are_clipped_before_the_optimizer_state():
    train_state, _, metrics = trained("optimizer=adamw", "optimizer.clip_norm=0.01", "optimizer.b1=0.9")
    first_moment = jax.tree.leaves(train_state.optimizer_state[1][0].mu)
    assert metrics[:, 1].min() > 1
    assert np.sqrt(sum(np.sum(np.square(leaf)) for leaf in first_moment)) <= 0.01 * (1 - 0.9**3)


def test_the_held_out_loss_does_not_depend_on_the_batch_size_or_mesh():
    sample = BATCHES.reshape(-1, 33)[:11]

    def losses(*overrides):
        train_state, before, _ = trained(*overrides)
        params = jax.device_put(before, jax.tree.map(lambda param: param.sharding, train_state.params))
        return [sums["loss"] for batch in train_state.held_out_losses(params, sample) for sums in batch]

    assert len(losses()) == 11
    assert losses("train.microbatches=4") == pytest.approx(losses(), rel=1e-5)
    assert losses(*FSDP_TP) == pytest.approx(losses(), rel=1e-5)


def test_a_document_start_hides_what_came_before():
    """Swapping the second documents of two sequences leaves their total loss alone."""
    train_state, _, _ = trained()
    pair = BATCHES[0, :2].copy()
    pair[:, 15] = make_spec().data.start_token
    swapped = np.concatenate([pair[:, :15], pair[::-1, 15:]], axis=1)
    (sums,) = train_state.held_out_losses(train_state.params, np.concatenate([pair, swapped]))
    losses = [row["loss"] / row["terms"] for row in sums]
    assert sum(losses[:2]) == pytest.approx(sum(losses[2:]), abs=2e-6)


@pytest.mark.parametrize(("decay", "at_a_quarter"), [("linear", 0.775), ("cosine", 0.868)])
def test_the_schedule(decay, at_a_quarter):
    spec = make_spec(
        "optimizer.lr=1", "optimizer.warmup_share=0.2", "optimizer.final_lr_share=0.1", f"optimizer.schedule={decay}"
    )
    rates = [learning_rates(spec)(progress) for progress in (0.05, 0.2, 0.4, 0.6, 1)]
    assert rates == pytest.approx([0.25, 1, at_a_quarter, 0.55, 0.1], abs=1e-3)


@pytest.mark.slow
def test_fewer_microbatches_are_a_step_on_the_smaller_batch():
    batch = np.random.default_rng(0).integers(256, size=(4, 33), dtype=np.int32)
    parts, whole = (make_train_state(make_spec(*MICRO, each)) for each in ("train.microbatches=4", "seed=0"))
    assert figures(parts.step(batch.__getitem__, 0.01, 2)) == pytest.approx(
        figures(step(whole, batch[[0, 1, 0, 1]], 0.01)), rel=1e-4
    )


def test_a_snapshot_says_whether_it_is_finite():
    train_state = make_train_state(make_spec(*MICRO, "train.batch_size=8"))
    assert all(train_state.snapshot(True).are_finite)
    step(train_state, BATCHES[0], float("nan"))
    assert not all(train_state.snapshot(True).are_finite)
