"""What a run takes from the model that it starts from, besides the weights."""

import json

import pytest
import tokenizers

from diloco_cli.weights.source import open_source
from support.corpora import trained_tokenizer
from support.families import CONFIGS, config_in
from support.specs import make_spec

SPECIALS = "<|endoftext|>", "<s>", "<|im_start|>", "<|im_end|>"


@pytest.fixture
def folder(tmp_path):
    return config_in(tmp_path, CONFIGS["llama2"])


@pytest.mark.parametrize(
    ("template", "settings", "start", "opens_prompts"),
    [
        pytest.param("<s> $A", {"bos_token": "<s>", "eos_token": "<|endoftext|>"}, "<s>", True, id="Llama"),
        pytest.param("$A", {"bos_token": None, "eos_token": "<|im_end|>"}, "<|endoftext|>", False, id="Qwen"),
        pytest.param(
            "$A",
            {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"},
            "<|endoftext|>",
            False,
            id="SmolLM2-Instruct",
        ),
    ],
)
def test_a_prompt_has_a_first_token_only_if_the_tokenizer_adds_one(
    template, settings, start, opens_prompts, folder, tmp_path
):
    theirs = trained_tokenizer(tmp_path / "tokenizer.json", SPECIALS)
    theirs.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=[("<s>", 1)])
    theirs.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    ours = open_source(folder).tokenizer()
    assert (ours.start, ours.opens_prompts) == (SPECIALS.index(start), opens_prompts)
    assert ours.encode_prompt("el río") == theirs.encode("el río").ids
    assert ours.encode_prompt("") == [ours.start]


def test_the_generation_config_decides_the_stop_tokens(folder, tmp_path):
    assert open_source(folder).stop_tokens() == [2]
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 0]}))
    assert open_source(folder).stop_tokens() == [7, 0]


@pytest.mark.parametrize(
    ("overrides", "rate"),
    [
        ("", 1e-4),
        ("optimizer=muon", 1e-4),
        ("init.default_lr=3e-5", 3e-5),
        ("optimizer.lr=0.5", 0.5),
        ("init.default_lr=null", None),
    ],
)
def test_a_pretrained_model_does_not_get_the_tiny_models_learning_rate(overrides, rate, folder):
    spec = make_spec(f"init.source={folder}", "data.tokenizer=bytes", *overrides.split())
    assert spec.optimizer.lr == (rate or 0.027)  # that of a new model of its width
