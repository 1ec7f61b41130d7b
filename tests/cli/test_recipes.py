"""What `auto` gives the learning rate, the betas, the warm-up, the sequence length and the tokenizer."""

import pytest

from diloco_cli.cli.config.catalogue import group_options
from diloco_cli.cli.config.compose import amend_config, compose_spec
from diloco_cli.errors import InputError
from diloco_cli.launch.preparation.preflight import check_new_run
from diloco_cli.spec.checks.validation import validate
from diloco_cli.store.directory import RunDirectory
from support.command import in_process
from support.corpora import saved, trained_tokenizer
from support.families import CONFIGS, config_in
from support.specs import compose_afresh

TOYS = "tiny", "tiny_llama", "tiny_moe", "small"
SHAPE_OF_135M = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49_152}
SHAPE_OF_7B = {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32, "vocab_size": 32_000}


def recipe(spec):
    optimizer = spec.optimizer
    return optimizer.lr, optimizer.b1, optimizer.b2, optimizer.warmup_share, spec.train.seq_len, spec.data.tokenizer


def pretrained(folder, shape=SHAPE_OF_135M, context=8192):
    """Returns a folder with a model's config, and with neither weights nor a tokenizer."""
    return config_in(folder, CONFIGS["llama2"] | shape | {"max_position_embeddings": context})


def planned(*overrides):
    return compose_spec(overrides, needed=())


@pytest.mark.parametrize("toy", TOYS)
def test_the_toys_keep_the_values_that_were_tuned_on_them(toy):
    assert recipe(compose_afresh(f"model={toy}")) == (0.012, 0.55, 0.99, 0.2, 64, "bytes")
    muon = compose_afresh(f"model={toy}", "optimizer=muon")
    assert (*recipe(muon), muon.optimizer.momentum) == (0.02, 0.8, 0.99, 0.03, 64, "bytes", 0.8)


@pytest.mark.parametrize("preset", sorted(set(group_options()["model"]) - set(TOYS)))
def test_every_real_preset_has_a_customary_recipe(preset):
    lr, b1, b2, warmup_share, seq_len, tokenizer = recipe(compose_afresh(f"model={preset}"))
    assert 1e-4 < lr < 1e-3
    assert (b1, b2, warmup_share) == (0.9, 0.95, 0.02)
    assert seq_len >= 1024
    assert preset[:4] in tokenizer.lower()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("model=llama3_1b", (4e-4, 0.9, 0.95, 0.02, 2048, "meta-llama/Llama-3.2-1B")),
        ("model=llama3_70b optimizer=muon", (1.5e-4, 0.9, 0.95, 0.02, 4096, "meta-llama/Llama-3.2-1B")),
        ("model=gpt2", (6e-4, 0.9, 0.95, 0.02, 1024, "openai-community/gpt2")),
        ("model=gemma3_270m model.vocab_size=384", (6e-4, 0.9, 0.95, 0.02, 2048, "bytes")),
        ("model=small model.layers=48", (6e-4, 0.9, 0.95, 0.02, 2048, "bytes")),
        ("model=small model.vocab_size=50_304", (0.012, 0.55, 0.99, 0.2, 64, "bytes")),
        ("model=llama3_1b data=tokens data.paths=mine", (4e-4, 0.9, 0.95, 0.02, 2048, None)),
        ("model=llama3_1b +rehearse=cpu", (4e-4, 0.9, 0.95, 0.02, 64, "bytes")),
    ],
)
def test_the_recipe_follows_the_model(overrides, expected):
    assert recipe(compose_afresh(*overrides.split())) == expected


def test_a_value_that_is_set_wins_even_if_it_is_the_toys(tmp_path):
    toys = "optimizer.lr=0.012", "optimizer.b1=0.55", "optimizer.b2=0.99", "optimizer.warmup_share=0.2"
    toys += "train.seq_len=64", "data.tokenizer=bytes"
    assert recipe(compose_afresh("model=llama3_1b", *toys)) == recipe(compose_afresh())
    lines = ["# @package _global_", *(override.replace("=", ": ") for override in toys)]
    saved(tmp_path, "\n".join(lines), "experiment/mine.yaml")
    source = f"init.source={pretrained(tmp_path / 'base')}"
    assert recipe(compose_spec(["+experiment=mine", source], tmp_path)) == recipe(compose_afresh())


def test_an_interpolation_reads_the_chosen_value():
    spec = compose_afresh("model=gpt2", "run.name=lr-${optimizer.lr}", "eval.tokens=${train.seq_len}")
    assert (spec.run.name, spec.eval.tokens) == ("lr-0.0006", 1024)


def test_a_large_vocabulary_with_no_known_tokenizer_is_planned_and_not_trained():
    model = "model=small", "model.layers=48", "model.vocab_size=50_000"
    assert planned(*model).train.seq_len == 2048
    with pytest.raises(InputError, match=r"no tokenizer for model\.vocab_size=50000.* Name one with data\.tokenizer"):
        compose_spec(model)


def test_the_plan_shows_the_recipe_without_the_hub():
    printed = " ".join(in_process("plan", "model=llama3_1b").stdout.split())
    assert "lr=0.0004, b1=0.9, b2=0.95, warmup_share=0.02; seq_len=2048, tokenizer=meta-llama/Llama-3.2-1B" in printed


def test_a_stored_run_keeps_its_recipe_when_a_group_is_chosen_again(tmp_path):
    spec = compose_afresh("model=llama3_1b", "optimizer.lr=1e-5")
    RunDirectory(tmp_path).create(spec)
    config = RunDirectory(tmp_path).read_spec().model_dump(mode="json")
    amend_config(config, ["model=llama3_1b", "optimizer=adamw", "data=stdlib"], None)
    assert validate(config) == spec


@pytest.mark.parametrize(
    ("shape", "context", "overrides", "lr", "seq_len"),
    [
        (SHAPE_OF_135M, 512, [], 1e-4, 512),
        (SHAPE_OF_7B, 8192, [], 2e-5, 4096),
        (SHAPE_OF_7B, 8192, ["adapter=lora"], 2e-4, 4096),
        (SHAPE_OF_7B, 8192, ["adapter=lora", "init.default_lr=3e-5"], 3e-5, 4096),
    ],
)
def test_a_pretrained_model_gets_a_fine_tuning_recipe(shape, context, overrides, lr, seq_len, tmp_path):
    folder = pretrained(tmp_path, shape, context)
    assert recipe(planned(f"init.source={folder}", *overrides)) == (lr, 0.9, 0.95, 0.05, seq_len, folder)


def test_chat_lora_has_one_rate_for_its_adapter_and_another_for_all_weights(tmp_path):
    job = "+experiment=chat_lora", "topology.devices=1", f"init.source={pretrained(tmp_path)}"
    assert planned(*job).optimizer.lr == 2e-3
    assert planned(*job, "adapter=none").optimizer.lr == 1e-4


def test_a_run_hands_down_its_rate_only_to_a_run_that_trains_the_same_weights(tmp_path):
    RunDirectory(tmp_path / "run").create(compose_afresh("model=smollm2_135m", "optimizer.lr=3e-5"))
    assert planned(f"init.source={tmp_path}/run").optimizer.lr == 3e-5
    assert planned(f"init.source={tmp_path}/run", "adapter=lora").optimizer.lr == 2e-3


def test_a_source_also_replaces_a_users_own_default_model(tmp_path):
    saved(tmp_path, "defaults: [tiny, _self_]\nlayers: 3", "model/tiny.yaml")
    spec = compose_spec([f"init.source={pretrained(tmp_path / 'base')}"], tmp_path, needed=())
    assert spec.model.settings["layers"] == SHAPE_OF_135M["num_hidden_layers"]


def test_a_source_with_no_tokenizer_is_refused_until_one_is_named(tmp_path):
    source = f"init.source={pretrained(tmp_path)}"
    with pytest.raises(InputError, match=r"has no tokenizer\.json.* Name that with data\.tokenizer"):
        compose_spec([source])
    assert compose_spec([source, "data.tokenizer=bytes"]).data.tokenizer == "bytes"


def test_another_tokenizer_than_the_sources_is_refused(tmp_path):
    folder = config_in(tmp_path, CONFIGS["llama2"] | {"vocab_size": 384})
    trained_tokenizer(tmp_path / "tokenizer.json")
    check_new_run(compose_afresh(f"init.source={folder}"))
    with pytest.raises(InputError, match=r"data\.tokenizer=bytes is not the tokenizer that init\.source=.* unset"):
        check_new_run(compose_afresh(f"init.source={folder}", "data.tokenizer=bytes"))
