"""Every family against transformers itself, on small random checkpoints that it has written."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from diloco_cli.algorithm.fragments import Layout
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.inference.loaded import load_model
from diloco_cli.inference.sampling import generate
from diloco_cli.protocol.state import CoordinatorState
from diloco_cli.spec.weights import trained
from diloco_cli.store.checkpointing.checkpoints import PARAMETER_PREFIX, CheckpointManifest, Checkpoints
from diloco_cli.store.directory import RunDirectory
from diloco_cli.weights.export import export, export_adapter
from diloco_cli.weights.source import load, open_source, stage_source
from support.families import CONFIGS, TOKENS, config_in, forward, logits
from support.specs import make_spec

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
def test_logits_and_the_balance_loss_match(name, devices, scan, written):
    source = open_source(str(written / name))
    architecture = source.model.model_copy(update={"scan": scan}).architecture()
    batch_axis, theirs = (
        "expert" if "experts" in architecture.axis_sizes() else "fsdp",
        np.load(written / name / "answers.npz"),
    )
    ours, routing = forward(architecture, load(source), **{batch_axis: devices}, tensor=devices)
    assert np.abs(ours - theirs["logits"]).max() < 1e-4
    if "router_aux_loss_coef" in CONFIGS[name]:
        assert float(routing.balance) == pytest.approx(float(theirs["balance"]), rel=1e-5)
        assert float(routing.loss) == pytest.approx(0.03 * float(theirs["balance"]), rel=1e-5)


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


def run_with_an_adapter(folder, base, targets):
    """As training leaves one, with random factors. Returns the logits of its base with the adapter beside it."""
    source = f"init.source={base}", "data.tokenizer=bytes"
    spec = make_spec(*source, "train.seq_len=32", "adapter=lora", "adapter.alpha=3", targets)
    spec = spec.with_values("adapter", new_tokens=(int(TOKENS[0, 2]), 319))
    (run := RunDirectory(folder)).create(spec.with_values("init", checksum=stage_source(spec, run.initial_model)))
    for name, content in Tokenizer.load("bytes").as_files().items():
        (run.path / "tokenizer" / name).write(content)
    random, checkpoints = np.random.default_rng(0), Checkpoints(run.checkpoints)
    factors = {each.name: random.normal(0, 0.2, each.shape).astype("f4") for each in trained(spec.weights())}
    checkpoints.save("1-1", "island-0", {PARAMETER_PREFIX + name: each for name, each in factors.items()})
    tensors = Layout.of(spec.weights(), 1).tensors
    checkpoints.publish("1-1", CheckpointManifest(tensors, (), {}, ("island-0",), CoordinatorState()))
    return logits(spec.model.architecture(), load(open_source(str(base))) | factors, adapter=spec.adapter)


@pytest.fixture(scope="module")
def adapted(written, tmp_path_factory):
    root, runs, ours = tmp_path_factory.mktemp("adapted"), tmp_path_factory.mktemp("runs"), {}
    for name in CONFIGS:
        targets = "[query,value,down]" if name in ("gpt2", "mistral") else "all"
        ours[name] = run_with_an_adapter(runs / name, written / name, f"adapter.targets={targets}")
        export(source := open_source(str(runs / name)), root / name, "float32")
        export_adapter(source, root / name / "adapter", "float32")
    return ours, ask_transformers("load", root)


def test_peft_and_a_merged_export_compute_the_logits_of_an_adapter(name, written, adapted):
    ours, folder = adapted[0][name], adapted[1] / name
    assert np.abs(ours - np.load(written / name / "answers.npz")["logits"]).max() > 0.1
    assert np.abs(ours - np.load(folder / "adapted.npy")).max() < 1e-4
    assert np.abs(ours - np.load(folder / "answers.npz")["logits"]).max() < 1e-4


def test_an_exported_adapter_is_read_back_as_the_merged_model(name, adapted):
    folder = adapted[1] / name
    merged = load(open_source(str(folder)))
    for weight, values in load(open_source(str(folder / "adapter"))).items():
        np.testing.assert_allclose(values, merged[weight], atol=1e-5)
