"""Imports, exports and sampling against transformers itself."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from diloco_cli.inference.loaded import load_model
from diloco_cli.inference.sampling import generate
from diloco_cli.train.backend import MeshBackend
from diloco_cli.train.sharding import build_mesh
from diloco_cli.weights.source import open_source
from support.command import QUICK, diloco, train
from support.corpora import trained_tokenizer
from support.specs import make_spec

pytestmark = pytest.mark.transformers

PROMPT = "def árbol(self): <x>"
LAYOUTS = "text", "sharded-bf16", "spelling-4-with-head", "multimodal", "multimodal-spelling-4", "multimodal-new-names"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    trained_tokenizer(root / "mine.json")
    with_bpe = f"data.tokenizer={root}/mine.json", "model.vocab_size=300", "model.rope_global_divisor=8"
    for suffix, overrides in {"": (), "-bpe": with_bpe}.items():
        train(root / f"run{suffix}", *QUICK, "topology.count=1", "train.steps=100", *overrides)
        assert diloco("export", root / f"run{suffix}", root / f"export{suffix}").returncode == 0
    side = Path(__file__).with_name("transformers_side.py")
    subprocess.run([os.environ["TRANSFORMERS_PYTHON"], side, root, PROMPT], check=True)
    return root


def greedy(source, *options):
    result = diloco("sample", source, "--prompt", PROMPT, "--max-tokens=24", "--temperature=0", "--json", *options)
    return {key: json.loads(result.stdout or pytest.fail(result.stderr))[key] for key in ("prompt_tokens", "tokens")}


def theirs(root, name):
    return json.loads((root / "answers.json").read_text())[name]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_greedy_sampling_from_an_import_gives_transformers_tokens(layout, root):
    assert len(set(theirs(root, layout)["tokens"])) > 6
    source, answer = open_source(str(root / layout)), theirs(root, layout)
    model = load_model(source, "float32", unrolled=True)
    assert list(generate(model, answer["prompt_tokens"], 24, 0, 0, source.stop_tokens())) == answer["tokens"]


def test_so_does_the_command(root):
    assert greedy(root / "multimodal", "--tokenizer=bytes") == theirs(root, "multimodal")


@pytest.mark.parametrize("suffix", ["", "-bpe"])
def test_transformers_gives_a_trained_export_our_tokens_and_logits(suffix, root):
    answer = theirs(root, f"export{suffix}")
    assert greedy(root / f"run{suffix}") == answer
    abstract_model, params = load_model(open_source(str(root / f"run{suffix}")), "float32")
    tokens, model = np.array([answer["prompt_tokens"] + answer["tokens"]]), abstract_model.bind(params)
    backend = MeshBackend(build_mesh(make_spec().islands[0].shape), "none", "plain")
    logits = model.logits(model(tokens, np.zeros_like(tokens), backend)[0])
    assert np.abs(logits - np.load(root / f"export{suffix}.npy")).max() < 1e-4
