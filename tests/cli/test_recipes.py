"""What `auto` gives the optimizer, its betas, a pretrained rate, the sequence length and the tokenizer."""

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
def test_the_toys_read_bytes_and_have_their_own_betas_for_adamw(toy):
    assert recipe(compose_afresh(f"model={toy}"))[1:] == (0.9, 0.95, 0.02, 64, "bytes")
    assert recipe(compose_afresh(f"model={toy}", "optimizer=adamw"))[1:] == (0.7, 0.99, 0.15, 64, "bytes")


@pytest.mark.parametrize("preset", sorted(set(group_options()["model"]) - set(TOYS)))
def test_every_real_preset_has_a_customary_recipe(preset):
    spec = compose_afresh(f"model={preset}", "train.steps=50_000")
    lr, b1, b2, warmup_share, seq_len, tokenizer = recipe(spec)
    assert 4e-4 < lr < 2e-3
    assert (spec.optimizer.name, spec.optimizer.momentum, b1, b2, warmup_share) == ("muon", 0.95, 0.9, 0.95, 0.02)
    assert seq_len >= 1024
    assert preset[:4] in tokenizer.lower()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("model=llama3_1b", (2048, "meta-llama/Llama-3.2-1B")),
        ("model=llama3_70b", (4096, "meta-llama/Llama-3.2-1B")),
        ("model=gpt2", (1024, "openai-community/gpt2")),
        ("model=gemma3_270m model.vocab_size=384", (2048, "bytes")),
        ("model=small model.layers=48", (2048, "bytes")),
        ("model=small model.vocab_size=50_304", (64, "bytes")),
        ("model=llama3_1b data=tokens data.paths=mine", (2048, None)),
        ("model=llama3_1b +rehearse=cpu", (64, "bytes")),
    ],
)
def test_the_sequences_and_the_tokenizer_follow_the_model(overrides, expected):
    assert recipe(compose_afresh(*overrides.split()))[-2:] == expected


def test_a_value_that_is_set_wins(tmp_path):
    mine = "optimizer.lr=0.012", "optimizer.b1=0.55", "optimizer.b2=0.99", "optimizer.warmup_share=0.2"
    mine += "train.seq_len=64", "data.tokenizer=bytes"
    expected = 0.012, 0.55, 0.99, 0.2, 64, "bytes"
    assert recipe(compose_afresh("model=llama3_1b", *mine)) == expected
    lines = ["# @package _global_", *(override.replace("=", ": ") for override in mine)]
    saved(tmp_path, "\n".join(lines), "experiment/mine.yaml")
    source = f"init.source={pretrained(tmp_path / 'base')}"
    assert recipe(compose_spec(["+experiment=mine", source], tmp_path)) == expected


def test_a_model_is_tuned_with_adamw_unless_muon_has_trained_it(tmp_path):
    published = f"init.source={pretrained(tmp_path / 'base')}"
    assert (planned(published).optimizer.name, planned(published).optimizer.weight_decay) == ("adamw", 0.1)
    assert planned(published, "optimizer=muon").optimizer.name == "muon"
    RunDirectory(tmp_path / "run").create(compose_afresh())
    assert planned(f"init.source={tmp_path}/run").optimizer.name == "muon"
    assert planned(f"init.source={tmp_path}/run", "adapter=lora").optimizer.name == "adamw"


def test_an_interpolation_reads_the_chosen_value():
    spec = compose_afresh("model=gpt2", "run.name=lr-${optimizer.lr}", "eval.tokens=${train.seq_len}")
    assert (spec.run.name, spec.eval.tokens) == (f"lr-{spec.optimizer.lr:g}", 1024)


def test_a_large_vocabulary_with_no_known_tokenizer_is_planned_and_not_trained():
    model = "model=small", "model.layers=48", "model.vocab_size=50_000"
    assert planned(*model).train.seq_len == 2048
    with pytest.raises(InputError, match=r"no tokenizer for model\.vocab_size=50000.* Name one with data\.tokenizer"):
        compose_spec(model)


def test_the_plan_shows_the_recipe_without_the_hub():
    printed = " ".join(in_process("plan", "model=llama3_1b").stdout.split())
    assert "Recipe: muon with lr=0.0" in printed
    assert "b1=0.9, b2=0.95, warmup_share=0.02; seq_len=2048, tokenizer=meta-llama/Llama-3.2-1B" in printed


def test_a_stored_run_keeps_its_recipe_when_a_group_is_chosen_again(tmp_path):
    spec = compose_afresh("model=llama3_1b", "optimizer.lr=1e-5")
    RunDirectory(tmp_path).create(spec)
    config = RunDirectory(tmp_path).read_spec().model_dump(mode="json")
    amend_config(
        config, ["model=llama3_1b", "optimizer=auto", "method=decoupled", "failure=elastic", "data=stdlib"], None
    )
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
    with pytest.raises(InputError, match=r"has no tokenizer, .* Name that with data\.tokenizer"):
        compose_spec([source])
    assert compose_spec([source, "data.tokenizer=bytes"]).data.tokenizer == "bytes"


def test_another_tokenizer_than_the_sources_is_refused(tmp_path):
    folder = config_in(tmp_path, CONFIGS["llama2"] | {"vocab_size": 384})
    trained_tokenizer(tmp_path / "tokenizer.json")
    check_new_run(compose_afresh(f"init.source={folder}"))
    with pytest.raises(InputError, match=r"data\.tokenizer=bytes is not the tokenizer that init\.source=.* unset"):
        check_new_run(compose_afresh(f"init.source={folder}", "data.tokenizer=bytes"))
