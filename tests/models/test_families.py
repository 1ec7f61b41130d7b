"""Every family, without transformers. test_families_in_transformers.py compares them with it."""

import math

import numpy as np
import pytest

from diloco_cli.errors import InputError
from diloco_cli.inference.loaded import Loaded
from diloco_cli.inference.sampling import generate
from diloco_cli.models.decoder import DecoderConfig
from diloco_cli.models.decoder.families import FAMILIES
from diloco_cli.models.decoder.weights import described
from diloco_cli.spec.abstract_model import AbstractModel
from diloco_cli.weights.source import open_source, shapes_of
from support.families import CONFIGS, TOKENS, YARN, config_in, logits
from support.specs import make_spec

PUBLISHED = {
    "gemma2_2b": 2_614_341_888,
    "gemma2_9b": 9_241_705_984,
    "gemma4_12b": 11_907_350_320,
    "gemma4_26b_a4b": 25_233_141_790,
    "gpt2": 124_439_808,
    "llama2_7b": 6_738_415_616,
    "llama3_1b": 1_235_814_400,
    "llama3_3b": 3_212_749_824,
    "llama3_8b": 8_030_261_248,
    "llama3_70b": 70_553_706_496,
    "mistral_7b": 7_248_023_552,
    "mixtral_8x7b": 46_702_792_704,
    "olmo2_1b": 1_484_916_736,
    "olmo2_7b": 7_298_617_344,
    "olmoe_1b_7b": 6_919_161_856,
    "qwen2.5_0.5b": 494_032_768,
    "qwen2.5_7b": 7_615_616_512,
    "qwen3_0.6b": 596_049_920,
    "qwen3_1.7b": 1_720_574_976,
    "qwen3_4b": 4_022_468_096,
    "qwen3_8b": 8_190_735_360,
    "qwen3_30b_a3b": 30_532_122_624,
    "smollm2_135m": 134_515_008,
    "smollm2_360m": 361_821_120,
    "smollm2_1.7b": 1_711_376_384,
    "smollm3_3b": 3_075_098_624,
}


def random_model(name, tmp_path):
    model, random = open_source(config_in(tmp_path, CONFIGS[name])).model, np.random.default_rng(0)
    return model, {name: random.normal(0, 0.4, shape).astype("f4") for name, shape in shapes_of(model).items()}


def test_every_family_has_a_config_here():
    assert {DecoderConfig.read_hugging_face_config(each)["family"] for each in CONFIGS.values()} == set(FAMILIES)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_preset_has_the_published_number_of_parameters(name):
    weights = described(make_spec(f"model={name}").model.architecture())
    assert sum(math.prod(each.shape) for each in weights.values()) == PUBLISHED[name]


@pytest.mark.parametrize("name", ["gpt2", "smollm3"])
def test_packed_documents_get_the_logits_that_they_have_alone(name, tmp_path):
    model, params = random_model(name, tmp_path)
    packed = logits(model.architecture(), params, TOKENS.reshape(1, -1), np.repeat([[0, 1]], 24, axis=1))
    assert np.abs(packed.reshape(2, 24, -1) - logits(model.architecture(), params)).max() < 1e-4


@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
def test_sampling_with_a_cache_follows_the_logits_of_training(name, tmp_path):
    model, params = random_model(name, tmp_path)
    unrolled, model = AbstractModel(model.architecture(), "float32"), model.model_copy(update={"scan": True})
    tokens = [5, 6, 7, *generate(Loaded(unrolled, params), [5, 6, 7], 12, temperature=0, seed=0, stops=())]
    assert logits(model.architecture(), params, np.array([tokens]))[0, 2:-1].argmax(axis=-1).tolist() == tokens[3:]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("llama2", {"model_type": "mamba"}, "model_type is mamba, and the known ones are gemma2, gemma3, .*qwen3"),
        ("llama2", {"hidden_act": "relu2"}, "hidden_act=relu2"),
        ("llama2", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type=dynamic"),
        ("llama2", {"rope_parameters": {"rope_type": "longrope"}}, "rope_type=longrope"),
        ("llama2", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ("llama2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama2", {"rope_interleaved": True}, "rope_interleaved=True"),
        ("llama2", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ("llama2", {"hidden_size": None}, "hidden_size is None"),
        ("llama3", {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "lacks 'low_freq_factor'"),
        ("llama3", {"num_key_value_heads": 3}, "kv_heads=3 must divide"),
        ("qwen3", {"rope_scaling": {"rope_type": "dynamic", "factor": 4}}, "rope_type=dynamic"),
        ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "no original_max_position_embeddings"),
        ("qwen3", {"rope_scaling": YARN | {"beta_fast": 8}}, "beta_fast=8"),
        ("qwen3", {"layer_types": ["linear_attention"] * 4}, "layer_types must be"),
        ("qwen2-no-window", {"layer_types": ["sliding_attention"] * 4}, "uses no sliding_window"),
        ("mistral", {"layer_types": ["full_attention"] * 4}, "layer_types="),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx=True"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights=False"),
    ],
)
def test_a_config_that_would_be_computed_wrongly_is_refused(name, change, message, tmp_path):
    with pytest.raises(InputError, match=message):
        open_source(config_in(tmp_path, CONFIGS[name] | change))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=tiny_llama model.window=8", "window=8 cannot be used with model.family=llama. Use model.window=null"),
        ("model=tiny_llama model.family=gpt2", "Use model.positions=1024"),
        ("model=tiny_llama model.family=falcon", "model.family=falcon is not known. Use one of llama, "),
        ("model=gpt2 train.seq_len=1025", "train.seq_len=1025 is too long: the model has learned only 1,024"),
        ("optimizer.state_dtype=bfloat16 optimizer.b2=0.999", "b2=0.999 needs optimizer.state_dtype=float32"),
    ],
)
def test_settings_that_a_family_cannot_have_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        make_spec(*overrides.split())
