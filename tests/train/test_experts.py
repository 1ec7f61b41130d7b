"""The kernels against every expert on every token, and a sharded step against one device's."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from diloco_cli.train.kernels import experts, products
from diloco_cli.train.step import StepPrograms
from support.islands import loss_and_gradients, make_train_state, seeded_params, step_programs
from support.specs import make_spec

BATCH = np.random.default_rng(0).integers(0, 256, (1, 4, 33), dtype=np.int32)
SMALL = "model=tiny_moe", "model.width=32", "model.mlp_width=16", "train.batch_size=4", "train.seq_len=32"
EXACT = "dry_run=true train.compute_dtype=float32 train.remat=projections"
LIKE_A_GPU = f"topology=one_gpu topology.pools.gpu.accelerator=h100-8 {EXACT}"
LIKE_A_TPU = f"topology=two_v5e {EXACT}"
KERNELS = {
    "ragged": functools.partial(experts.ragged, interpret=True),
    "tiled": experts.tiled,
    "batched": functools.partial(experts.batched, all_experts=6, project=products.project),
    "only its loop": functools.partial(experts.batched, all_experts=50, project=products.project),
}


def expert(w, x, product):
    return product(jnp.tanh(product(x, w["up"], True)), w["down"], False)


def by_definition(_, w, x_TD, chosen_TA, shares_TA):
    outputs_TND = jnp.einsum("tnf,nfd->tnd", jnp.tanh(jnp.einsum("td,nfd->tnf", x_TD, w["up"])), w["down"])
    return jnp.einsum("ta,tan,tnd->td", shares_TA, jax.nn.one_hot(chosen_TA, len(w["up"])), outputs_TND)


@functools.cache
def differentiated(kernel):
    def run(chosen, *inputs):
        y, pull_back = jax.vjp(lambda w, x, shares: kernel(expert, w, x, chosen, shares), *inputs)
        return y, pull_back(jnp.cos(y))

    return jax.jit(run)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("choices", [range(4), [2], [0, 0, 0, 3], range(-2, 6), [-1, 4]], ids=str)
def test_no_choice_is_dropped_however_uneven_they_are(kernel, choices):
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, 0.4, (4, 5, 7)).astype("f4") for name in ("up", "down")}
    inputs = rng.choice(choices, (37, 2)), weights, rng.normal(size=(37, 7)).astype("f4"), rng.random((37, 2), "f4")
    found, expected = (jax.tree.leaves(differentiated(each)(*inputs)) for each in (KERNELS[kernel], by_definition))
    for each, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(each, wanted, atol=2e-5)


programs = functools.partial(step_programs, *SMALL)


@functools.cache
def gradients(*overrides):
    sharded, params = programs(*overrides), seeded_params(*SMALL)
    placed = {name: jax.device_put(params[name], like.sharding) for name, like in sharded.params.items()}
    return loss_and_gradients(sharded, placed, BATCH)


@pytest.mark.slow
@pytest.mark.parametrize(
    "mesh",
    [
        "mesh.fsdp=2 model.scan=true train.remat=full",
        "mesh.fsdp=2 mesh.tensor=2",
        f"{LIKE_A_GPU} mesh.fsdp=2 mesh.tensor=2",
        f"{LIKE_A_TPU} mesh.fsdp=2",
    ],
)
def test_sharded_experts_give_one_devices_loss_and_gradients(mesh):
    (loss, found), (plain_loss, expected) = gradients("mesh.expert=2", *mesh.split()), gradients()
    assert float(loss) == pytest.approx(float(plain_loss), rel=1e-6)
    for name, gradient in expected.items():
        np.testing.assert_allclose(found[name], gradient, atol=2e-5 * np.abs(gradient).max())


@pytest.mark.slow
def test_no_device_ever_holds_all_the_experts():
    sharded = programs("mesh.expert=2", "mesh.fsdp=2", "model.experts=14", "model.scan=true", "optimizer=adamw")
    assert sharded.params["layers.expert_up"].sharding.shard_shape((2, 14, 16, 32)) == (2, 7, 16, 16)
    text = next(sharded.lower())[1].compile().as_text()
    assert "7,16,32]" in text and not any(f"14,{shape}]" in text for shape in ("16,32", "16,16", "32,16"))


def test_the_balance_loss_has_a_gradient_and_is_not_in_the_loss_that_is_reported():
    (loss, weighted), (plain_loss, plain) = gradients("model.balance_weight=1"), gradients()
    assert loss == plain_loss
    assert not np.allclose(weighted["layers.router"], plain["layers.router"], rtol=0.1)


@pytest.mark.slow
def test_a_step_reports_the_load_over_its_microbatches():
    state = make_train_state(make_spec(*SMALL, "train.microbatches=2"))
    *earlier, last = (state.step(BATCH[0].__getitem__, 0.0) for _ in range(20))
    assert not any("expert_load" in each for each in earlier)
    np.testing.assert_allclose(np.mean(last["expert_load"], axis=1), [1, 1], atol=1e-3)
    assert last["busiest_expert"] == pytest.approx(np.max(last["expert_load"]), abs=1e-3)
    assert 2 < last["balance_loss"] < 3


@pytest.mark.slow
@pytest.mark.parametrize("experiment", ["gemma4_12b", "gemma4_moe", "llama70b"])
def test_the_step_of_a_large_experiment_lowers_for_a_tpu_at_full_size(experiment, monkeypatch):
    monkeypatch.setattr(jax.sharding.AbstractMesh, "devices", np.array([SimpleNamespace(platform="tpu")]))
    spec = make_spec("dry_run=true", f"+experiment={experiment}")
    sizes = (shape := spec.islands[0].shape).mesh.sizes
    sharded = StepPrograms(spec, shape, jax.sharding.AbstractMesh(tuple(sizes.values()), tuple(sizes)), "splash")
    traced = jax.jit(sharded.differentiate).trace(sharded.params, {}, sharded.batch_MBX, 1)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert f"num_partitions = {shape.devices}" in text and "splash_mha_dkv" in text
    assert ("gmm" in text) == (experiment == "gemma4_moe")
