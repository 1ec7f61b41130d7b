"""Adapters that PEFT has made, and exports in transformers 4."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from diloco_cli.weights.source import load, open_source
from support.chats import chat_tokenizer, special_tokenizer
from support.command import in_process, train
from support.corpora import saved
from support.families import CONFIGS, TOKENS, logits, random_checkpoint
from support.tuning import tuning_job

pytestmark = pytest.mark.transformers

QUERIES = {"target_modules": ["q_proj"]}
TIED = "llama-biased"
ADAPTERS = {
    "plain": ("llama3", {"target_modules": "all-linear"}),
    "patterns": (
        "llama3",
        {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"1.self_attn.q_proj": 9}},
    ),
    "dora": ("llama3", {"target_modules": "all-linear", "use_dora": True}),
    "biases": (TIED, QUERIES | {"bias": "all"}),
    "saved-modules": ("llama3", QUERIES | {"modules_to_save": ["embed_tokens", "lm_head", "input_layernorm"]}),
    "saved-head-of-tied": (TIED, QUERIES | {"modules_to_save": ["lm_head"]}),
    "saved-and-kept-tied": (TIED, QUERIES | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "embedding-of-tied": (TIED, {"target_modules": ["embed_tokens", "q_proj"]}),
    "head": ("llama3", {"target_modules": ["lm_head"]}),
    "added-tokens": (TIED, QUERIES | {"vocab_size": 328, "trainable_token_indices": [int(TOKENS[0, 1]), 325]}),
    "input-first": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "experts": ("mixtral", QUERIES | {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    "one-of-experts": ("olmoe", QUERIES | {"target_parameters": ["experts.down_proj"]}),
}


def side(script, *arguments, **environment):
    command = os.environ["TRANSFORMERS_PYTHON"], Path(__file__).with_name(script), *arguments
    return subprocess.check_output(command, env=os.environ | environment)


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for base in {base for base, _ in ADAPTERS.values()}:
        random_checkpoint(root / base, CONFIGS[base] | ({} if base == "gpt2" else {"num_hidden_layers": 2}))
    side("peft_side.py", root, json.dumps(TOKENS.tolist()), json.dumps(ADAPTERS))
    return root


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_of_peft_gives_its_logits(adapters, name):
    source = open_source(str(adapters / name))
    ours = logits(source.model.architecture(), load(source))
    np.testing.assert_allclose(ours, np.load(adapters / name / "logits.npy"), atol=2e-4)


def test_transformers_4_generates_the_same_from_exports(tmp_path):
    job = tuning_job(tmp_path)
    chat_tokenizer(tmp_path / "base", "mistral")  # a template that the run replaces
    settings = json.loads((tmp_path / "base/tokenizer_config.json").read_text())
    as_version_5_saves = {"tokenizer_class": "TokenizersBackend", "extra_special_tokens": ["<|open|>"]}
    (tmp_path / "base/tokenizer_config.json").write_text(json.dumps(settings | as_version_5_saves))
    train(tmp_path / "tuned", *job, "platform=virtual", "train.steps=2")
    text = "data=text", f"data.paths={saved(tmp_path, ' '.join(map(str, range(3000))), 'a.txt')}"
    tokenizer = f"data.tokenizer={special_tokenizer(tmp_path / 'tokenizer', eos_token='<|endoftext|>')}"
    model = "model=tiny_llama", "model.vocab_size=320", "topology.count=1", "wandb.mode=disabled"
    train(tmp_path / "new", *text, tokenizer, *model, "platform=virtual", "train.steps=2")

    ours = []
    for run, options in {"tuned": ["--chat"], "new": []}.items():
        assert in_process("export", tmp_path / run, tmp_path / f"{run}-export").returncode == 0
        greedy = "--prompt=1 2", "--max-tokens=8", "--temperature=0", "--json"
        sample = json.loads(in_process("sample", tmp_path / run, *greedy, *options).stdout)
        ours.append({"prompt_tokens": sample["prompt_tokens"], "tokens": sample["tokens"], "dtype": "torch.float32"})
    older = Path(os.environ["TRANSFORMERS_PYTHON"]).parents[1] / "version-4"
    exports = tmp_path / "tuned-export", tmp_path / "new-export"
    assert json.loads(side("older_side.py", "1 2", *exports, PYTHONPATH=str(older))) == ours
