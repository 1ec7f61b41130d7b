"""DPO's loss and gradients, from the records on, against TRL."""

import os
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

from diloco_cli.data.chat.packing import pack
from diloco_cli.data.preparation import cache
from diloco_cli.spec.weights import REFERENCE_PREFIX
from diloco_cli.train.sharding import build_mesh
from diloco_cli.train.step import StepPrograms
from diloco_cli.weights.parts import stored_parts
from diloco_cli.weights.source import load, open_source
from support.chats import chat_tokenizer, conversations_in, jsonl, questions, turns
from support.families import CONFIGS, random_checkpoint
from support.specs import make_spec

pytestmark = pytest.mark.transformers

LENGTH = 320
CASES = [(question, answer, "I do not know" + "!" * number) for number, (question, answer) in enumerate(questions(8))]
FORMS = {
    "turns": lambda q, a, b: {"prompt": turns(q), "chosen": turns("", a)[1:], "rejected": turns("", b)[1:]},
    "implicit": lambda q, a, b: {"chosen": turns("Hi", "Ho", q, a), "rejected": turns("Hi", "Ho", q, b)},
    "strings": lambda q, a, b: {"prompt": q, "chosen": f" {a}", "rejected": f" {b}"},
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("dpo")
    for seed, name in enumerate(["base", "policy"]):
        chat_tokenizer(random_checkpoint(root / name, CONFIGS["llama3"] | {"num_hidden_layers": 2}, seed), "gemma")
    for name, form in FORMS.items():
        jsonl(root / f"{name}.jsonl", [form(*case) for case in CASES])
    side = Path(__file__).with_name("trl_side.py")
    subprocess.run(
        [os.environ["TRANSFORMERS_PYTHON"], side, root], check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"}
    )
    return root


@pytest.mark.parametrize(
    ("form", "is_packed", "mesh"),
    [
        ("turns", False, ()),
        ("turns", True, ("topology.devices=4", "mesh.fsdp=2", "mesh.tensor=2", "train.max_logits=40000")),
        ("implicit", True, ()),
        ("strings", True, ()),
    ],
)
def test_the_loss_the_rewards_and_the_gradients_are_those_of_trl(root, form, is_packed, mesh):
    job = "objective=dpo", "objective.beta=0.3", "data=preferences", f"data.paths={root / form}.jsonl"
    spec = make_spec(*job, f"init.source={root / 'base'}", f"train.seq_len={LENGTH}", *mesh)
    data = cache.provide(spec.data, cache.tokenizer_of(spec.data), 320, LENGTH).data
    pairs = [np.array(pair, np.uint32) for pair in conversations_in(data.prepared[0])]
    rows = pack(pairs, LENGTH + 1) if is_packed else np.concatenate([pack([pair], LENGTH + 1) for pair in pairs])
    assert (len(rows) < len(pairs)) == is_packed
    rows = np.pad(rows, ((0, len(rows) % 2), (0, 0)), constant_values=pack(pairs[:1], LENGTH + 1)[0, -1])

    shape = spec.islands[0].shape
    step = StepPrograms(spec.model_copy(update={"data": data}), shape, build_mesh(shape), "plain")
    frozen = {REFERENCE_PREFIX + name: values for name, values in load(open_source(str(root / "base"))).items()}
    params = load(open_source(str(root / "policy")))
    gradients, metrics = jax.jit(step.differentiate)(params, frozen, rows[None].astype(np.int32))

    theirs = np.load(root / f"{form}.npz")
    for ours, name in {"loss": "loss", "reward_margin": "margins", "reward_accuracy": "accuracies"}.items():
        assert float(metrics[ours]) == pytest.approx(theirs[name], abs=1e-4)
    for name, (part,) in stored_parts(spec.model.architecture()).items():
        gradient = np.asarray(gradients[part.ours])[part.place]
        np.testing.assert_allclose(gradient.T if part.is_transposed else gradient, theirs[name], atol=1e-4)
