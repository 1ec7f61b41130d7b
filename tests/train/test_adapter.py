"""A step with a frozen base, and a loss on some of the tokens."""

import functools

import jax
import numpy as np
import pytest

from diloco_cli.data.chat import marks
from diloco_cli.data.chat.packing import pack
from diloco_cli.data.eval_sets import EvalLoss, EvalSample
from diloco_cli.train.sharding import build_mesh
from diloco_cli.train.state import TrainState
from support.islands import compile_when_called, figures, step
from support.specs import MICRO, make_spec

RANDOM = np.random.default_rng(0)
BASE = {each.name: RANDOM.normal(0, 0.3, each.shape).astype("f4") for each in make_spec(*MICRO).weights()}
FSDP_TP = "topology.devices=4", "mesh.fsdp=2", "mesh.tensor=2"


def conversation(length, context):
    ids = RANDOM.integers(250, 257, length, np.uint32)  # among them the token that starts a document of plain text
    ids[:context] |= marks.UNTRAINED
    ids[0] |= marks.FIRST
    return ids


TALKS = [conversation(*each) for each in [(33, 30), (20, 2), (13, 4), (9, 8), (10, 3), (11, 5), (25, 3)]]
PACKED = pack(TALKS, 33).astype(np.int32)
TARGETS = sum(marks.count_targets(each) for each in TALKS)


def state_of(*overrides, new_tokens=(), base=BASE):
    spec = make_spec(*MICRO, "adapter=lora", "adapter.rank=4", "optimizer=adamw", *overrides).with_values(
        "data", is_packed=True
    )
    spec = spec.with_values("adapter", new_tokens=new_tokens)
    shape, types = spec.islands[0].shape, {each.name: each.dtype for each in spec.weights()}
    return TrainState(spec, shape, build_mesh(shape), lambda name: base[name].astype(types[name]), compile_when_called)


@functools.cache
def trained(*overrides):
    state = state_of(*overrides)
    return state, np.array([figures(step(state, PACKED, 0.01)) for _ in range(3)])


def held_out_loss(state, rows):
    return EvalLoss.of([x for batch in state.held_out_losses(state.params, rows) for x in batch], EvalSample(rows)).loss


def test_the_loss_is_the_mean_over_trained_tokens_whether_or_not_they_are_packed():
    state, metrics = trained()
    alone = [held_out_loss(state, pack([each], 33).astype(np.int32)) for each in TALKS]
    expected = np.average(alone, weights=[marks.count_targets(each) for each in TALKS])
    assert held_out_loss(state, PACKED) == pytest.approx(expected, rel=1e-5)
    assert metrics[0, 2] == 4 * 32 - TARGETS
    fresh = state_of()
    assert metrics[0, 0] == pytest.approx(held_out_loss(fresh, PACKED), rel=1e-5)


@pytest.mark.parametrize(
    "overrides",
    [("train.microbatches=4",), pytest.param((*FSDP_TP, "model.scan=false"), marks=pytest.mark.slow)],
    ids=" ".join,
)
def test_microbatches_and_meshes_take_the_same_steps(overrides):
    np.testing.assert_allclose(trained(*overrides)[1], trained()[1], rtol=1e-4)


def test_only_the_factors_are_trained_and_saved_and_each_is_sharded_like_its_base():
    state, metrics = trained(*FSDP_TP, "model.scan=false")
    assert metrics[2, 0] < metrics[1, 0] < metrics[0, 0]
    np.testing.assert_equal({name: np.array(each) for name, each in state.frozen.items()}, BASE)
    assert len(state.params) == 14
    assert (
        sum(each.size for each in state.snapshot(True).arrays.values())
        == 3 * 2 * 4 * (sum(each.shape[-1] for each in state.params.values())) + 1
    )
    specs = [state.params[f"layers.{name}"].sharding.spec[-1] for name in ("up_lora_a", "up_lora_b", "down_lora_a")]
    assert specs == [("fsdp", "context"), "tensor", "tensor"]


@pytest.mark.slow
def test_a_base_in_bfloat16_keeps_its_vectors_and_nearly_its_loss():
    state, metrics = trained("adapter.base_dtype=bfloat16")
    assert {name: str(state.frozen[name].dtype) for name in ("embedding", "layers.up", "final_norm")} == {
        "embedding": "bfloat16",
        "layers.up": "bfloat16",
        "final_norm": "float32",
    }
    assert 0 < np.abs(metrics[:, 0] - trained()[1][:, 0]).max() < 0.02
    assert {str(each.dtype) for each in jax.tree.leaves(state.params)} == {"float32"}


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [(), FSDP_TP], ids=["whole", "2x2"])
def test_the_rows_of_new_tokens_are_trained_as_if_they_were_in_the_table(mesh):
    tokens = [251, 255]
    state = state_of(*mesh, new_tokens=tuple(tokens))
    for _ in range(3):
        step(state, PACKED, 0.01)
    change = np.asarray(state.params["embedding_lora_rows"])
    assert np.abs(change).mean() > 0.01
    embedding = BASE["embedding"].copy()
    embedding[tokens] += change
    merged = state_of(*mesh, base=BASE | {"embedding": embedding})
    merged.params = {name: state.params[name] for name in merged.params}
    assert held_out_loss(state, PACKED) == pytest.approx(held_out_loss(merged, PACKED), rel=1e-5)
