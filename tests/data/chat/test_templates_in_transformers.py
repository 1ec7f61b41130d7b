"""Ids, and the loss on packed conversations, against transformers on each conversation by itself."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from diloco_cli.data.chat import marks
from support.chats import TEMPLATES, chat_tokenizer, conversations_in, dialogues, jsonl
from support.command import diloco, in_process
from support.families import CONFIGS, random_checkpoint

DIALOGUES = dialogues(9)


def ask_transformers(*models):
    command = os.environ["TRANSFORMERS_PYTHON"], Path(__file__).with_name("templates_side.py"), *models
    return json.loads(subprocess.check_output(command, input=json.dumps(DIALOGUES).encode()))


def compare(model, theirs, folder, command):
    def ours(*arguments):
        result = command(*arguments, "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    data = "data=chat", f"data.paths={jsonl(folder / 'chat.jsonl', DIALOGUES)}", "train.seq_len=400"
    (prepared,) = ours("data", "prepare", f"init.source={model}", *data)["sources"]
    assert sorted(list(map(marks.ids_of, each)) for each in conversations_in(prepared["folder"])) == sorted(
        theirs["ids"]
    )
    assert prepared["tokens"] < 401 * len(theirs["ids"]) / 2
    score = ours("eval", model, *data)
    assert (score["tokens"], score["loss"]) == (theirs["tokens"], pytest.approx(theirs["loss"], abs=1e-4))
    sample = ours("sample", model, "--chat", "--max-tokens=0", "--prompt", DIALOGUES[0][0]["content"])
    assert sample["prompt_tokens"] == theirs["prompt"]


@pytest.mark.transformers
def test_each_style_of_template(tmp_path):
    configs = CONFIGS["qwen3"], CONFIGS["llama3"], CONFIGS["gemma3"], CONFIGS["gpt2"] | {"n_positions": 400}
    models = [
        chat_tokenizer(random_checkpoint(tmp_path / style, config), style)
        for style, config in zip(TEMPLATES, configs, strict=True)
    ]
    for model, theirs in zip(models, ask_transformers(*models), strict=True):
        compare(model, theirs, tmp_path, in_process)


@pytest.mark.pretrained
def test_a_real_chat_model(tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    compare(model, *ask_transformers(model), tmp_path, diloco)
