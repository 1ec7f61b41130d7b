"""`mesh.context`: sequences that are split across devices give the loss and the gradients of one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from diloco_cli.errors import InputError
from diloco_cli.spec.kernels import attention_kernels
from diloco_cli.train.kernels import attention
from support.islands import loss_and_gradients, seeded_params, step_programs
from support.specs import MICRO, make_spec

# Its documents and windows cross the places where a sequence is split.
BATCH = np.random.default_rng(0).integers(0, 256, (1, 4, 33), dtype=np.int32)
BATCH[0, [0, 0, 1, 2], [11, 20, 16, 15]] = make_spec().data.start_token
EXPERTS = "model=tiny_moe", "train.seq_len=32", "train.batch_size=4"
ODD_HEADS = *MICRO, "model.heads=3", "model.kv_heads=1"


@functools.cache
def on_one_device(model, sequences):
    programs = step_programs(*model, f"train.batch_size={sequences}")
    return loss_and_gradients(programs, seeded_params(*model), BATCH[:, :sequences])


@pytest.mark.parametrize(
    ("model", "sequences", "mesh"),
    [
        (MICRO, 2, ("mesh.context=2", "mesh.fsdp=2", "mesh.tensor=2", "train.remat=full", "train.max_logits=2200")),
        pytest.param(MICRO, 2, ("mesh.context=2",), marks=pytest.mark.slow),
        pytest.param(ODD_HEADS, 3, ("mesh.context=2",), marks=pytest.mark.slow),
        pytest.param(EXPERTS, 2, ("mesh.context=2", "mesh.expert=2"), marks=pytest.mark.slow),
    ],
    ids=["with FSDP and tensor", "alone", "odd heads and sequences", "with experts"],
)
def test_the_loss_and_the_gradients_are_those_of_one_device(model, sequences, mesh):
    programs = step_programs(*model, f"train.batch_size={sequences}", *mesh)
    loss, gradients = loss_and_gradients(programs, seeded_params(*model), BATCH[:, :sequences])
    expected_loss, expected = on_one_device(model, sequences)
    assert loss == pytest.approx(expected_loss, rel=1e-6)
    for name, gradient in expected.items():
        np.testing.assert_allclose(gradients[name], gradient, atol=2e-5 * np.abs(gradient).max())


@pytest.mark.parametrize("window", [None, 5])
def test_cudnns_blocks_of_a_very_long_sequence_attend_as_the_whole_does(window, monkeypatch):
    monkeypatch.setattr(attention_kernels, "_LONGEST_MASK", 16)
    monkeypatch.setattr(attention_kernels, "_CUDNN_QUERY_BLOCK", 16)
    q, k, v = (jax.random.normal(jax.random.key(heads), (1, 32, heads // 2, 8)) for heads in (8, 4, 5))
    segments = jnp.repeat(jnp.arange(2), jnp.array([20, 12]))[None]
    in_blocks = attention.fused(q, k, v, segments, window, implementation="xla")
    np.testing.assert_allclose(in_blocks, attention.plain(q, k, v, segments, window), atol=1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["mesh.context=2", "train.seq_len=33"], "mesh.context=2 does not divide train.seq_len=33"),
        (["mesh.context=3", "train.seq_len=33"], "mesh.context=3 does not divide the 32 columns"),
        (["mesh.context=16", "mesh.fsdp=4"], "mesh.fsdp=4 x mesh.context=16 does not divide the 32 columns"),
    ],
)
def test_a_split_that_is_not_even_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        make_spec(*MICRO, *overrides)
