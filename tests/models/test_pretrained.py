"""Real weights, against transformers on the same files."""

import argparse
import json
import os
import subprocess
from pathlib import Path

import pytest

from diloco_cli.weights.source import open_source
from support.command import in_process, train
from support.corpora import saved

pytestmark = [pytest.mark.pretrained, pytest.mark.usefixtures("optimizing_compiler")]
SMOLLM2, GPT2 = "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n    if n < 2:\n",
    "Après un été à Besançon, Zoë écrivit à son frère :",
    "Best day ever 🎉🎂 and then 👩‍🚀",
    " 1, 1, 2, 3, 5, 8,\t13,  21,",
]
TEXT, LENGTH = Path(argparse.__file__).read_text()[:5000], 256


def ask_transformers(name, **question):
    command = os.environ["TRANSFORMERS_PYTHON"], Path(__file__).with_name("pretrained_side.py"), name
    return json.loads(subprocess.check_output(command, input=json.dumps(question).encode()))


def ours(*arguments):
    result = in_process(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def greedy(name, prompt, count):
    sample = ours("sample", name, "--prompt", prompt, "--temperature=0", f"--max-tokens={count}")
    return {key: sample[key] for key in ("prompt_tokens", "tokens")}


@pytest.mark.parametrize("name", [SMOLLM2, GPT2])
def test_greedy_tokens_and_the_loss_equal_those_of_transformers(name, tmp_path):
    tokenizer = open_source(name).tokenizer()
    ids = [tokenizer.start, *tokenizer.encode([TEXT])[0].tolist()]
    sequences = [ids[start : start + LENGTH + 1] for start in range(0, len(ids) - LENGTH, LENGTH)]
    theirs = ask_transformers(name, prompts=PROMPTS, count=64, sequences=sequences)
    assert [greedy(name, prompt, 64) for prompt in PROMPTS] == theirs["samples"]
    score = ours("eval", name, "data=text", f"data.paths={saved(tmp_path, TEXT, 'a.txt')}", f"train.seq_len={LENGTH}")
    assert score["tokens"] == len(sequences) * LENGTH
    assert score["loss"] == pytest.approx(theirs["loss"], abs=1e-3)


def test_a_tuned_chat_model_keeps_its_template_and_stop_tokens(tmp_path):
    name, run, out = f"{SMOLLM2}-Instruct", tmp_path / "run", tmp_path / "out"
    job = "topology.count=1 train.steps=2 train.batch_size=1 train.seq_len=32 eval.tokens=32 eval.count=1"
    text = saved(tmp_path, TEXT * 20, "a.txt")
    train(run, "+experiment=smollm2", f"init.source={name}", f"data.paths={text}", "wandb.mode=disabled", *job.split())
    assert in_process("export", run, out).returncode == 0
    question = {"chat": [{"role": "user", "content": "Hello"}], "prompts": PROMPTS[:1], "count": 16}
    before, after = ask_transformers(name, **question), ask_transformers(out, **question)
    assert after["chat"] == before["chat"]
    assert before["stops"] in after["stops"]
    assert after["samples"] == [greedy(run, PROMPTS[0], 16)]
