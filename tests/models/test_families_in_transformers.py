"""Every family against transformers itself, on small random checkpoints that it has written."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from diloco_cli.inference.loaded import load_model
from diloco_cli.inference.sampling import generate
from diloco_cli.weights.export import export
from diloco_cli.weights.source import load, open_source
from support.families import CONFIGS, TOKENS, config_in, logits

pytestmark = [pytest.mark.transformers, pytest.mark.parametrize("name", CONFIGS)]


def ask_transformers(verb, root):
    side = Path(__file__).with_name("families_side.py")
    subprocess.run([os.environ["TRANSFORMERS_PYTHON"], side, verb, root, json.dumps(TOKENS.tolist())], check=True)
    return root


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("written")
    for name, config in CONFIGS.items():
        config_in(root / name, config)
    return ask_transformers("create", root)


@pytest.fixture(scope="module")
def exported(written, tmp_path_factory):
    root = tmp_path_factory.mktemp("exported")
    for name in CONFIGS:
        export(open_source(str(written / name)), root / name, "float32")
    return ask_transformers("load", root)


@pytest.mark.parametrize(("devices", "scan"), [(1, False), (2, True)], ids=["whole", "2x2-scanned"])
def test_logits_match(name, devices, scan, written):
    source = open_source(str(written / name))
    architecture = source.model.model_copy(update={"scan": scan}).architecture()
    ours = logits(architecture, load(source), fsdp=devices, tensor=devices)
    assert np.abs(ours - np.load(written / name / "answers.npz")["logits"]).max() < 1e-4


def test_greedy_tokens_match(name, written):
    model = load_model(open_source(str(written / name)), "float32", unrolled=True)
    ours = generate(model, TOKENS[0, :5].tolist(), 16, temperature=0, seed=0, stops=())
    assert list(ours) == np.load(written / name / "answers.npz")["greedy"].tolist()


def test_keys_that_a_config_leaves_out_get_transformers_defaults(name, written, tmp_path):
    terse = open_source(config_in(tmp_path, CONFIGS[name]))
    assert terse.model.architecture() == open_source(str(written / name)).model.architecture()


def test_transformers_computes_the_same_from_an_export(name, written, exported):
    before, after = (np.load(root / name / "answers.npz")["logits"] for root in (written, exported))
    np.testing.assert_array_equal(after, before)
