"""A plug-in that breaks a rule is refused before anything starts, with the rule named."""

import sys
from pathlib import Path

import pytest

from diloco_cli.cli.config.compose import compose_spec
from diloco_cli.errors import InputError
from diloco_cli.launch.preparation.plugin_rules import check_plugins
from support.command import in_process
from support.corpora import saved

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
FLAWED = """
import itertools
import jax.numpy as jnp
import numpy as np
import optax

class Int8:
    block = 32
    def encode(self, x):
        scale = jnp.maximum(jnp.abs(x).max(axis=1, keepdims=True) / 127, 1e-20)
        return jnp.round(x / scale).astype(jnp.int8), scale
    def decode(self, parts):
        return parts[0] * parts[1]

class Mixing(Int8):
    def decode(self, parts):
        return jnp.roll(parts[0], 1, axis=0).astype(jnp.float32)

class DividesByZero(Int8):
    def decode(self, parts):
        return parts[1] / parts[0]

class InNumpy(Int8):
    def encode(self, x):
        return (np.sign(x),)

def counting():
    steps = itertools.count()
    return lambda progress: next(steps)

def unit_rows(gradients, weights, is_embedding):
    return gradients[0] / jnp.linalg.norm(gradients[0], axis=1, keepdims=True)

def normalised():
    return optax.stateless(lambda gradients, _: [each / jnp.linalg.norm(each) for each in gradients])

def halved(learning_rate):
    return optax.stateless(lambda gradients, _: optax.tree.cast(gradients, jnp.float16))
"""


@pytest.fixture(autouse=True)
def _own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize(
    ("override", "rule"),
    [
        ("compression._target_=flawed.Int8", "must decode exactly, but its mul can round"),
        ("compression.download={_target_:flawed.Mixing}", "must decode each block by itself"),
        ("compression._target_=flawed.DividesByZero", "must decode in JAX to finite float32"),
        ("compression._target_=flawed.InNumpy", "encode .* in JAX .* It raised TracerArrayConversionError"),
        ("optimizer.schedule={_target_:flawed.counting}", "must depend on the share of the budget alone"),
        ("optimizer.schedule={_target_:math.log,_partial_:true}", "must give a finite number from 0 up"),
        ("method.merge={_target_:flawed.unit_rows,_partial_:true}", "must stay finite for a row of zeros"),
        ("method.merge={_target_:flawed.unit_rows}", "cannot be built: .* add _partial_: true"),
        ("outer._target_=flawed.normalised", "a finite step for a gradient of zeros"),
        ("outer._target_=builtins.dict", "must be an optax.GradientTransformation"),
        ("outer._target_=absent.sgd", "cannot be imported: No module named 'absent'. Install it"),
        ("optimizer._target_=optax.lion", "cannot be built: .*unexpected keyword argument 'eps'"),
        ("optimizer=halved", "must keep the shapes and types"),
    ],
)
def test_the_rule_is_named(override, rule, tmp_path):
    saved(tmp_path, FLAWED, "flawed.py")
    saved(tmp_path, "_target_: flawed.halved", "optimizer/halved.yaml")
    with pytest.raises(InputError, match=rf"^[a-z.]+\._target_=\S+ .*{rule}"):
        check_plugins(compose_spec([override], tmp_path))


def test_shards_need_a_merge_that_treats_each_row_by_itself(tmp_path):
    saved(tmp_path, "def merge(gradients, weights, _):\n    return gradients[0] - gradients[0].mean(0)", "centred.py")
    override = "method.merge={_target_:centred.merge,_partial_:true}"
    check_plugins(compose_spec([override], tmp_path))
    check_plugins(compose_spec(["method=median", "topology.syncer_shards=2"], EXAMPLES))
    with pytest.raises(InputError, match="must treat each row by itself"):
        check_plugins(compose_spec([override, "topology.syncer_shards=2"], tmp_path))


def test_nothing_is_written_for_a_refused_plug_in(tmp_path):
    result = in_process("train", "outer._target_=builtins.dict", "run.dir=run", cwd=tmp_path)
    assert (result.returncode, "is refused" in result.stderr, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.parametrize(
    "choices", ["optimizer=signum outer=clipped method=median compression=sign", "optimizer=adamw_sqrt"]
)
def test_the_examples_keep_the_rules(choices):
    spec = compose_spec(choices.split(), EXAMPLES)
    check_plugins(spec)
    assert len(spec.plugins) == len(choices.split())


def test_targets_nest_as_in_hydra():
    chain = "[{_target_:optax.clip,max_delta:1.0},{_target_:optax.scale,step_size:-2.0}]"
    optimizer = compose_spec(["outer._target_=optax.chain", f"outer._args_={chain}"]).build("outer")
    assert optimizer.update([3.0], optimizer.init([0.0]))[0] == [-2]
