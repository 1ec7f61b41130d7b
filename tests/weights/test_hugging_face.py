"""Reading and writing checkpoints, against the fixture. test_transformers.py has the library itself."""

import shutil

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from diloco_cli.errors import InputError
from diloco_cli.inference.loaded import load_model
from diloco_cli.inference.sampling import generate
from diloco_cli.store.paths import location_of
from diloco_cli.weights import tensor_files
from diloco_cli.weights.export import export
from diloco_cli.weights.source import load, mismatches, open_source, stage_source
from support.gemma3_fixture import CONFIG, FIXTURE, SIZES, TENSORS, checkpoint
from support.specs import make_spec

EMBEDDING = TENSORS["model.embed_tokens.weight"]
ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8},
}


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(tensor_files, "_BLOCK_VALUES", 24 * 9)


@pytest.fixture
def plain(tmp_path):
    return open_source(checkpoint(tmp_path / "plain"))


@pytest.mark.parametrize(
    ("config", "prefix", "others"),
    [
        (SIZES | {"rope_parameters": ROPE}, "model.", {"lm_head.weight": EMBEDDING}),
        ({"model_type": "gemma3", "text_config": CONFIG}, "language_model.model.", {"vision_tower.x": np.zeros(1)}),
        ({"model_type": "gemma3", "text_config": SIZES | {"rope_parameters": ROPE}}, "model.language_model.", {}),
    ],
    ids=["transformers 5", "multimodal 4", "multimodal 5"],
)
def test_every_layout_and_spelling_gives_the_same_model(config, prefix, others, plain, tmp_path):
    tensors = {prefix + name.removeprefix("model."): tensor for name, tensor in TENSORS.items()} | others
    other = open_source(checkpoint(tmp_path / "other", config, tensors))
    assert other.model.architecture() == plain.model.architecture()
    np.testing.assert_equal(load(other), load(plain))


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"model_type": "bert"}, {}, "its model_type is bert"),
        ({"final_logit_softcapping": 30.0}, {}, "it has final_logit_softcapping=30.0"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, {}, "rope_type=dynamic"),
        ({"quantization_config": {"bits": 4}}, {}, "it is quantized"),
        ({"hidden_size": "wide"}, {}, "hidden_size is wide"),
        ({"num_hidden_layers": 8}, {}, "has no tensor model.layers.7.input_layernorm.weight"),
        (
            {"intermediate_size": 48},
            {},
            r"gate_proj.weight is F32 \[40, 24\], but its config implies floats of \[48, 24\]",
        ),
        ({}, {"lm_head.weight": np.concatenate([EMBEDDING[:-1], EMBEDDING[-1:] + 1])}, "has an output head of its own"),
    ],
)
def test_what_would_compute_something_else_is_refused(config, tensors, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(open_source(checkpoint(tmp_path, CONFIG | config, TENSORS | tensors)))


def test_a_model_in_the_hubs_cache_opens_offline(plain, tmp_path, monkeypatch):
    repository, commit = tmp_path / "cache/models--someone--tiny", "0" * 40
    shutil.copytree(plain.name, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    np.testing.assert_equal(load(open_source("someone/tiny")), load(plain))


def test_a_truncated_file_is_named(plain, tmp_path):
    path = tmp_path / "plain/model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"model\.safetensors is truncated or damaged"):
        load(plain)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_an_export_in_shards_has_the_tensors_that_came_in(dtype, plain, tmp_path):
    export(plain, tmp_path / "out", np.dtype(dtype).name, shard_bytes=30_000)
    shards = [safetensors.numpy.load_file(path) for path in (tmp_path / "out").glob("*.safetensors")]
    assert len(shards) > 1
    assert {n: t.tobytes() for each in shards for n, t in each.items()} == {
        n: t.astype(dtype).tobytes() for n, t in TENSORS.items()
    }
    again = open_source(str(tmp_path / "out"))
    assert again.model.architecture() == plain.model.architecture()
    np.testing.assert_equal(load(again), {name: each.astype(dtype).astype("f4") for name, each in load(plain).items()})
    with pytest.raises(InputError, match="not an empty folder"):
        export(plain, tmp_path / "out", "float32")


def test_a_padded_vocabulary_is_cut_and_any_other_difference_is_named(plain, tmp_path):
    model = plain.model.model_copy(update={"vocab_size": 50, "scan": False})
    assert list(mismatches(plain, model)) == []
    spec = make_spec().model_copy(update={"model": model}).with_values("init", source=plain.name)
    stage_source(spec, location_of(tmp_path / "init"))
    staged = {path.stem: np.load(path) for path in tmp_path.glob("init/*.npy")}
    np.testing.assert_equal(staged, load(plain) | {"embedding": EMBEDDING[:50]})
    assert "model.layers=2, but" in "".join(mismatches(plain, make_spec().model))


def test_a_source_brings_its_model_unless_one_is_chosen(plain):
    source = f"init.source={plain.name}", "data.tokenizer=bytes"
    assert make_spec(*source, "model.vocab_size=300").model.architecture().layers == 7
    assert make_spec(*source, "model=tiny").model.architecture().layers == 2


def test_the_cache_gives_transformers_next_token_at_each_place_and_past_the_window(plain):
    model, tokens = load_model(plain, "float32", unrolled=True), FIXTURE["tokens"][0].tolist()
    first, *rest = generate(model, tokens[:9], 12, temperature=0, seed=0, stops=())
    assert first == FIXTURE["logits"][0, 8].argmax()
    # The last token, from a prompt that holds all the others and so needs no cache.
    assert rest[-1:] == list(generate(model, [*tokens[:9], first, *rest[:-1]], 1, temperature=0, seed=0, stops=()))


def test_sampling_follows_its_seed_and_ends_at_a_stop(plain):
    model = load_model(plain, "float32", unrolled=True)
    first, other = (list(generate(model, [1], 20, temperature=1, seed=seed, stops=())) for seed in (0, 1))
    assert first != other
    assert list(generate(model, [1], 20, temperature=1, seed=0, stops=[first[5]])) == first[: first.index(first[5]) + 1]
