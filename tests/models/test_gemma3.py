import dataclasses
from collections import defaultdict

import jax
import numpy as np
import pytest

from diloco_cli.models.gemma3 import Gemma3Config
from diloco_cli.spec.abstract_model import AbstractModel
from diloco_cli.train.backend import MeshBackend
from diloco_cli.train.sharding import build_mesh
from support.gemma3_fixture import FIXTURE
from support.specs import make_spec

CONFIG = Gemma3Config(
    vocab_size=64,
    layers=7,
    width=24,
    mlp_width=40,
    heads=4,
    kv_heads=2,
    head_size=8,
    query_scalar=11,
    window=6,
    global_every=6,
    rope_local_base=10_000,
    rope_global_base=1_000_000,
    rope_global_divisor=8,
    scan=True,
)
BACKEND = MeshBackend(build_mesh(make_spec().islands[0].shape), "none", "plain")


def fixture_params():
    stacks = defaultdict(list)
    for theirs, ours, _, is_transposed in CONFIG.hugging_face_tensors():
        stacks[ours].append(FIXTURE[theirs].T if is_transposed else FIXTURE[theirs])
    return {name: np.stack(stack) if name.startswith("layers.") else stack[0] for name, stack in stacks.items()}


def logits(tokens, segments=None, dtype="float32", **changes):
    abstract_model = AbstractModel(dataclasses.replace(CONFIG, **changes), dtype)

    @jax.jit
    def forward(params, tokens, segments):
        model = abstract_model.bind(params)
        hidden = model(tokens, segments, BACKEND)
        return model.logits(hidden.reshape(tokens.size, -1)).reshape(*tokens.shape, -1)

    return np.asarray(forward(fixture_params(), tokens, np.zeros_like(tokens) if segments is None else segments))


@pytest.mark.parametrize("scan", [True, False])
def test_logits_match_transformers(scan):
    assert FIXTURE["tokens"].shape[1] > CONFIG.window
    assert np.abs(logits(FIXTURE["tokens"], scan=scan) - FIXTURE["logits"]).max() < 1e-4


@pytest.mark.parametrize(
    "mistake", [{"query_scalar": 8}, {"rope_global_divisor": 1}, {"window": 7}, {"global_every": 7}], ids=str
)
def test_the_fixture_would_catch_a_mistake(mistake):
    assert np.abs(logits(FIXTURE["tokens"], **mistake) - FIXTURE["logits"]).max() > 1e-2


def test_packed_documents_do_not_see_each_other():
    packed = logits(FIXTURE["tokens"].reshape(1, -1), segments=np.repeat([[0, 1]], 20, axis=1))
    assert np.abs(packed.reshape(FIXTURE["logits"].shape) - FIXTURE["logits"]).max() < 1e-4


def test_bfloat16_is_close_but_really_coarser():
    assert 1e-3 < np.abs(logits(FIXTURE["tokens"], dtype="bfloat16") - FIXTURE["logits"]).mean() < 0.1


@pytest.mark.parametrize(
    ("size", "scalar", "window", "divisor"),
    [("270m", 256, 512, 1), ("1b", 256, 512, 1), ("4b", 256, 1024, 8), ("12b", 256, 1024, 8), ("27b", 168, 1024, 8)],
)
def test_the_settings_that_a_parameter_count_cannot_check(size, scalar, window, divisor):
    config = make_spec(f"model=gemma3_{size}").model.architecture()
    assert (config.query_scalar, config.window, config.rope_global_divisor) == (scalar, window, divisor)
    assert (config.global_every, config.rope_local_base, config.rope_global_base) == (6, 1e4, 1e6)
