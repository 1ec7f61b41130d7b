"""What makes a step fit for scale must not change its gradients."""

import functools
import math
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from diloco_cli.algorithm.fragments import Layout
from diloco_cli.algorithm.payloads import Payloads
from diloco_cli.errors import InputError
from diloco_cli.island.fragment_ops import FragmentPrograms
from diloco_cli.train.backend import MeshBackend
from diloco_cli.train.kernels import attention, choice, keeping
from diloco_cli.train.sharding import build_mesh
from diloco_cli.train.state import _own_part
from diloco_cli.train.step import StepPrograms
from support.islands import figures, loss_and_gradients, make_train_state, seeded_params, step_programs
from support.islands import step as take_step
from support.specs import MICRO, make_spec

BATCH = np.random.default_rng(0).integers(0, 256, (1, 4, 33), dtype=np.int32)
BATCH[..., 11] = make_spec().data.start_token
FSDP_TP = ("topology.devices=4", "mesh.fsdp=2", "mesh.tensor=2")
CUDNN = "jax._src.cudnn.fused_attention_stablehlo"


programs = functools.partial(step_programs, *MICRO)


@functools.cache
def gradients(*overrides):
    return loss_and_gradients(programs(*overrides), seeded_params(*MICRO), BATCH)


@pytest.mark.parametrize(
    "overrides",
    [
        ("model.scan=true",),
        pytest.param(("model.scan=true", "train.remat=projections"), marks=pytest.mark.slow),
        ("model.scan=false", "train.remat=full", "train.max_logits=7500"),  # 5 chunks, which do not divide 32
        ("model.scan=true", "train.remat=full", "train.max_logits=2200", *FSDP_TP),
    ],
    ids=" ".join,
)
def test_scanning_rematerialisation_and_the_chunked_loss_leave_the_gradients_alone(overrides):
    (loss, found), (plain_loss, expected) = gradients(*overrides), gradients("model.scan=false")
    assert loss == pytest.approx(plain_loss, rel=1e-6)
    for name, gradient in expected.items():
        np.testing.assert_allclose(found[name], gradient, atol=2e-5 * np.abs(gradient).max())


def largest_array(step, last_axis):
    text = jax.jit(step.differentiate).lower(step.params, {}, step.batch_MBX, 1).as_text()
    shapes = (list(map(int, shape.split("x"))) for shape in re.findall(r"tensor<([\dx]+)xf32>", text))
    return max(math.prod(shape) for shape in shapes if shape[-1] == last_axis)


def test_the_logits_of_a_large_vocabulary_never_all_exist():
    step = programs("model.vocab_size=262144", "train.seq_len=1024")
    assert largest_array(step, 262_144) == make_spec().train.max_logits == 4 * 1024 * 262_144 // 8


def values_kept(step):
    """For the backward pass, beside the weights."""

    def pull_back(params, frozen, batch):
        return jax.vjp(
            lambda params: (
                step.objective.total(step.abstract_model.bind(params | frozen), step.unpack(batch), 1.0).value
            ),
            params,
        )

    _, kept = jax.eval_shape(pull_back, step.params, step.frozen, step.batch_BX)
    return sum(leaf.size for leaf in jax.tree.leaves(kept))


def test_each_policy_keeps_less_than_the_one_before():
    def kept(policy):
        return values_kept(programs(f"train.remat={policy}", "model.layers=6"))

    assert kept("none") > 2 * kept("projections") > 3 * kept("full")


def test_with_an_adapter_a_layer_keeps_no_second_projection_and_no_copy_of_the_base():
    wide = (
        "train.remat=projections",
        "model.width=256",
        "model.mlp_width=512",
        "model.head_size=64",
        "train.seq_len=512",
    )
    whole, adapted = programs(*wide), programs(*wide, "adapter=lora", "adapter.rank=2")
    assert values_kept(adapted) < 1.1 * values_kept(whole)


@pytest.mark.slow
def test_scanned_layers_of_several_kinds_have_the_gradients_of_unrolled_ones():
    """Five local layers and a global one come twice, and then two more local ones."""
    pattern = *MICRO, "model.layers=14"
    (loss, found), (plain_loss, expected) = (
        loss_and_gradients(step_programs(*pattern, *how), seeded_params(*pattern), BATCH)
        for how in (["train.remat=full"], ["model.scan=false"])
    )
    assert loss == pytest.approx(plain_loss, rel=1e-6)
    for name, gradient in expected.items():
        np.testing.assert_allclose(found[name], gradient, atol=2e-5 * np.abs(gradient).max())


@functools.cache
def attention_inputs():
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=(2, 384, heads, 128)).astype(np.float32) for heads in (4, 2, 2))
    return q / 11, k, v, np.stack([np.arange(384) // 300, np.arange(384) // 170]).astype(np.int32)


def attended(kernel, window, inputs=None):
    """The result, and its gradients by the queries, keys and values."""
    *qkv, segments = inputs or attention_inputs()

    def run(*qkv):
        out, pull_back = jax.vjp(lambda *qkv: kernel(*qkv, segments, window), *qkv)
        return out, *pull_back(jnp.cos(out))

    return jax.jit(run)(*qkv)


@pytest.mark.parametrize("window", [None, 100])
def test_splash_on_a_mesh_matches_plain_attention_in_interpret_mode(window):
    splash = MeshBackend(build_mesh(make_spec(*FSDP_TP).islands[0].shape), "none", "splash").attend
    for found, expected in zip(attended(splash, window), attended(attention.plain, window), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5 * np.abs(expected).max())


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 1100])
def test_splash_takes_small_heads_and_large_blocks(window):
    """Without a window, its backward pass is then fused."""
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=(1, 2048, heads, 64)).astype(np.float32) for heads in (2, 1, 1))
    inputs = q / 8, k, v, (np.arange(2048, dtype=np.int32) // 1500)[None]
    splash = functools.partial(attention.splash, cap=5.0, largest_block=1024, interpret=True)
    plain = functools.partial(attention.plain, cap=5.0)
    for found, expected in zip(attended(splash, window, inputs), attended(plain, window, inputs), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5 * np.abs(expected).max())


@pytest.mark.parametrize(("chip", "backward"), [("v5e-4", {"dq", "dkv"}), ("v6e-4", {"dkv"})])
def test_a_step_with_splash_lowers_for_a_tpu(chip, backward, monkeypatch):
    """Short of the TPU compiler, but Pallas checks its rules for blocks and types here."""
    monkeypatch.setattr(MeshBackend, "is_on_cpu", False)
    pool = "topology=two_v5e", f"topology.pools.small.accelerator={chip}", "mesh=fsdp_tp", "dry_run=true"
    spec = make_spec(*MICRO, *pool, "model.head_size=64", "model.window=4096", "train.seq_len=2048")
    shape = spec.islands[0].shape
    step = StepPrograms(spec, shape, build_mesh(shape), "splash")
    traced = jax.jit(step.differentiate).trace(step.params, {}, step.batch_MBX, 1)
    kernels = re.findall(r'kernel_name = "splash_mha_([a-z]+)', traced.lower(lowering_platforms=("tpu",)).as_text())
    assert sorted(kernels) == sorted(["fwd", *backward])  # `projections` keeps the output, so it is computed once


def test_the_arguments_that_cudnn_gets_mean_plain_attention():
    fused = functools.partial(attention.fused, implementation="xla")
    for found, expected in zip(attended(fused, 100), attended(attention.plain, 100), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5 * np.abs(expected).max())


def test_a_row_is_read_once_however_many_devices_hold_it():
    like, asked = programs("train.microbatches=2", *FSDP_TP).batch_MBX, []
    batch = _own_part(like, lambda places: asked.extend(places) or BATCH[0][places])
    assert asked == [0, 1, 2, 3]
    np.testing.assert_equal(np.asarray(batch), BATCH.reshape(like.shape))


@pytest.mark.parametrize("window", [None, 2, 100, 129, 250])
def test_blockwise_attention_matches_plain_attention(window):
    blockwise = functools.partial(attention.blockwise, cap=5.0, block=100)  # which does not divide the length
    plain = functools.partial(attention.plain, cap=5.0)
    for found, expected in zip(attended(blockwise, window), attended(plain, window), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5 * np.abs(expected).max())


def test_blockwise_attention_never_holds_a_whole_mask():
    q, segments = jnp.zeros((1, 4096, 1, 8)), jnp.zeros((1, 4096), jnp.int32)
    text = jax.jit(jax.grad(lambda q: attention.blockwise(q, q, q, segments, None).sum())).lower(q).as_text()
    assert max(math.prod(map(int, each.split("x"))) for each in re.findall(r"tensor<([\dx]+)x", text)) == 512 * 4096


@pytest.mark.slow
def test_a_gpus_step_in_two_programs_is_the_same_step():
    as_gpu = "topology=one_gpu", "train.compute_dtype=float32"
    same_optimizer = "optimizer=adamw", "optimizer.weight_decay=0.1"  # Muon would magnify the roundings that differ
    states = [make_train_state(make_spec(*MICRO, *same_optimizer, *more)) for more in ((), as_gpu)]
    assert [bool(state._run.update) for state in states] == [False, True]
    whole, apart = ([figures(take_step(state, BATCH[0], 0.01)) for _ in range(3)] for state in states)
    np.testing.assert_allclose(apart, whole, rtol=1e-4)


@pytest.mark.parametrize("kernel", ["cudnn", "blockwise"])
def test_every_program_lowers_for_cuda(kernel, monkeypatch):
    """JAX asks the installed cuDNN and GPU for their versions, which are made up here."""
    lower = jax.stages.Traced.lower
    monkeypatch.setattr(f"{CUDNN}.check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(f"{CUDNN}.check_compute_capability", lambda _: True)
    monkeypatch.setattr(jax.stages.Traced, "lower", lambda traced, **_: lower(traced, lowering_platforms=("cuda",)))
    spec = make_spec(
        *MICRO, "topology=one_gpu", "topology.pools.gpu.accelerator=h100-2", "train.compute_dtype=bfloat16"
    )
    mesh = build_mesh(shape := spec.islands[0].shape)
    step = StepPrograms(spec, shape, mesh, kernel)
    layout = Layout.of(step.abstract_model.weights, spec.method.fragments)
    of_fragments = FragmentPrograms(layout, Payloads.of(spec, layout), mesh, step.params, hosts=2)
    texts = {name: each.as_text() for name, each in (*step.lower(), *of_fragments.lower())}
    assert {"step", "update", "losses", "encode", "checksum", "collect_contribution"} <= texts.keys()
    assert ("__cudnn$fmha" in texts["step"]) == (kernel == "cudnn")


@pytest.mark.parametrize(("policy", "forward_passes"), [("projections", 1), ("full", 2)])
def test_cudnn_is_told_the_window_and_asked_for_no_more_than_is_needed(policy, forward_passes, monkeypatch):
    monkeypatch.setattr(f"{CUDNN}.check_cudnn_version", lambda: 91000)
    q, segments = jnp.zeros((1, 64, 2, 16), "bfloat16"), jnp.zeros((1, 64), "int32")
    layer = jax.checkpoint(lambda q: attention.fused(q, q, q, segments, 24), policy=keeping.POLICIES[policy])
    traced = jax.jit(jax.value_and_grad(lambda q: layer(q).sum())).trace(q)
    equations = re.findall(r"dot_product_attention_(fwd|bwd)_wrapper\[(.*?)\]", str(traced.jaxpr), re.S)
    assert [direction for direction, _ in equations] == ["fwd"] * forward_passes + ["bwd"]
    for _, parameters in equations:
        assert "sliding_window_length=24" in parameters
        assert "variadic_args=(True, False)" in parameters  # a mask, and no gradient for it


def test_auto_gives_cudnn_up_if_it_refuses_and_a_named_kernel_is_an_error(monkeypatch, capsys):
    gpu = SimpleNamespace(platform="gpu", compute_capability="9.0", device_kind="NVIDIA H100")
    auto, named = (make_spec("topology=one_gpu", f"train.attention={name}") for name in ("auto", "cudnn"))
    monkeypatch.setattr(choice, "cudnn_refusal", lambda *_: None)
    assert choice.attention_for(auto, auto.islands[0].shape, gpu) == "cudnn"
    monkeypatch.setattr(choice, "cudnn_refusal", lambda *_: "no engine")
    assert choice.attention_for(auto, auto.islands[0].shape, gpu) == "blockwise"
    assert "no engine" in capsys.readouterr().err
    with pytest.raises(InputError, match="no engine"):
        choice.attention_for(named, named.islands[0].shape, gpu)
