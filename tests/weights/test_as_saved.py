"""Checkpoints and adapters as people save them, and what an export says of its tokenizer."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from diloco_cli.data import tokenizer_files
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError
from diloco_cli.weights.source import load, open_source
from diloco_cli.weights.unlearned import unlearned_tokens
from support.chats import special_tokenizer
from support.families import CONFIGS, random_checkpoint

EMBEDDING = "model.embed_tokens.weight"
VALUES = "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight"


@pytest.fixture
def base(tmp_path):
    config = CONFIGS["llama2"] | {"num_hidden_layers": 1, "tie_word_embeddings": True}
    return special_tokenizer(random_checkpoint(tmp_path / "base", config))


def rewrite(folder, change):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    change(tensors)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")


def adapter(folder, base, tensors=None, **config):
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "base_model_name_or_path": str(base)} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    factors = {VALUES.format("A"): np.ones((4, 32), "f4"), VALUES.format("B"): np.ones((32, 4), "f4")}
    safetensors.numpy.save_file(factors | (tensors or {}), folder / "adapter_model.safetensors")
    return str(folder)


def test_tied_weights_may_be_saved_as_the_head(base):
    expected = load(open_source(str(base)))["embedding"]
    rewrite(base, lambda tensors: tensors.update({"lm_head.weight": tensors.pop(EMBEDDING)}))
    np.testing.assert_array_equal(load(open_source(str(base)))["embedding"], expected)


def test_a_head_that_differs_from_the_embedding_is_not_tied_to_it(base):
    rewrite(base, lambda tensors: tensors.update({"lm_head.weight": 2 * tensors[EMBEDDING]}))
    weights = load(open_source(str(base)))
    np.testing.assert_array_equal(weights["head"], 2 * weights["embedding"])


def test_tensors_that_are_left_out_are_named(base, capsys):
    names = "model.layers.0.self_attn.q_proj.bias", "model.layers.0.self_attn.rotary_emb.inv_freq", "vision_tower.x"
    rewrite(base, lambda tensors: tensors.update({name: np.ones(32, "f4") for name in names}))
    load(open_source(str(base)))
    assert capsys.readouterr().err.split()[-4:] == ["are", "left", "out:", f"{names[0]}."]


def test_an_adapter_is_merged_whether_it_lies_alone_or_beside_its_base(base, tmp_path):
    expected = load(open_source(str(base)))["layers.value"] + 2 * 4
    shutil.copytree(base, tmp_path / "both")
    for name in adapter(tmp_path / "alone", base), adapter(tmp_path / "both", "someone/else"):
        source = open_source(name)
        np.testing.assert_allclose(load(source)["layers.value"], expected)
        assert source.tokenizer().encodes_like(Tokenizer.load(str(base)))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type IA3, not LORA"),
        ({"init_lora_weights": "pissa_niter_4"}, "has init_lora_weights=pissa_niter_4"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "/nowhere/base"}, "needs its base. /nowhere/base is neither"),
        ({"tensors": {VALUES.format("B"): np.ones((16, 4), "f4")}}, "another size of model.layers.0.self_attn.v_proj"),
        ({"tensors": {"base_model.model.score.weight": np.ones(2, "f4")}}, "No weight of its base fits .*score"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(base, tmp_path, settings, cause):
    with pytest.raises(InputError, match=cause):
        load(open_source(adapter(tmp_path / "adapter", base, **settings)))


def test_a_token_is_unlearned_if_its_row_is_like_anothers_or_has_vanished():
    embedding, head = np.random.default_rng(0).normal(size=(2, 9000, 32))
    head[[3, 8500]] = head[7] + 0.02 * head[[3, 8500]]
    head[4] = head[7] + 0.3 * head[4]  # as after tuning
    embedding[5] *= 1e-6
    assert unlearned_tokens(embedding, head, [8500, 6, 5, 4, 3]) == [3, 5, 8500]


def test_a_replaced_template_is_the_only_one_in_an_export():
    files = {"tokenizer_config.json": b'{"chat_template": "old"}', tokenizer_files.TOOLS_TEMPLATE_FILE: b"old"}
    exported = tokenizer_files.for_any_reader(tokenizer_files.with_template(files, "new"))
    assert exported.keys() == {"tokenizer_config.json", "chat_template.jinja"}
    assert json.loads(exported["tokenizer_config.json"]) == {"chat_template": "new"}


def test_a_published_tokenizer_that_adds_no_token_is_stored_so(tmp_path):
    tokenizer = Tokenizer.load(str(special_tokenizer(tmp_path, eos_token="<|im_end|>")))
    for name, content in tokenizer.as_files().items():
        (tmp_path / name).write_bytes(content)
    stored = Tokenizer.stored(str(tmp_path))
    assert json.loads(stored.as_files()["tokenizer.json"])["post_processor"] is None
    assert (stored.start, stored.fingerprint, stored.end_token("auto")) == (256, tokenizer.fingerprint, None)
