"""Tokens and templates are found wherever transformers finds them."""

import json

import pytest
import tokenizers

from diloco_cli.data.chat.template import ChatTemplate
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError
from support.chats import jsonl, special_tokenizer
from support.command import in_process
from support.corpora import saved

WITH_EOS = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"


def stops_of(folder):
    tokenizer = Tokenizer.load(str(folder))
    return [tokenizer.added_tokens[token] for token in ChatTemplate(tokenizer).stop_tokens]


def test_a_class_names_its_tokens(tmp_path):
    special_tokenizer(tmp_path, ["<|endoftext|>"], tokenizer_class="GPT2Tokenizer", chat_template=WITH_EOS)
    assert stops_of(tmp_path) == ["<|endoftext|>"]


def test_a_map_of_special_tokens_names_them(tmp_path):
    special_tokenizer(tmp_path, ["<s>", "</s>"], first="<s>", chat_template=WITH_EOS)
    saved(tmp_path, "\ufeff" + json.dumps({"bos_token": "<s>", "eos_token": "</s>"}), "special_tokens_map.json")
    assert stops_of(tmp_path) == ["</s>"]


def test_the_settings_add_tokens(tmp_path):
    added = {256 + number: {"content": token, "special": True} for number, token in enumerate(["<s>", "<a>", "<end>"])}
    template = WITH_EOS.replace("eos_token", "'<end>'")
    special_tokenizer(tmp_path, ["<s>"], added_tokens_decoder=added, chat_template=template)
    assert ChatTemplate(Tokenizer.load(str(tmp_path))).stop_tokens == [258]


def test_a_tokenizer_that_is_older_than_tokenizer_json(tmp_path):
    special_tokenizer(tmp_path, tokenizer_class="GPT2Tokenizer")
    library = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    library.model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    assert Tokenizer.load(str(tmp_path)).encode(["Sí, 1"])[0].tolist() == library.encode("Sí, 1").ids
    saved(tmp_path, "{", "vocab.json")
    with pytest.raises(InputError, match=r"The tokenizer of .* cannot be read"):
        Tokenizer.load(str(tmp_path))


@pytest.mark.parametrize("place", ["settings", "files"])
def test_a_template_named_tool_use_is_taken_when_there_are_tools(tmp_path, place):
    templates = {"default": "\n  plain\n\n", "tool_use": "{% macro m() %}for tools{% endmacro %}\n{{ m() }} \n"}
    listed = [{"name": name, "template": template} for name, template in templates.items()]
    special_tokenizer(tmp_path, chat_template=listed if place == "settings" else "stale")
    if place == "files":
        saved(tmp_path, templates["default"], "chat_template.jinja")
        saved(tmp_path, templates["tool_use"], "additional_chat_templates/tool_use.jinja")
    template = ChatTemplate(Tokenizer.load(str(tmp_path)))
    assert (template.write([]), template.write([], tools=[{}])) == ("\n  plain\n", "for tools ")


def test_a_text_that_has_its_start_and_end_gets_no_second_ones(tmp_path):
    folder = special_tokenizer(tmp_path / "tokenizer", ["<s>", "</s>"], first="<s>", bos_token="<s>", eos_token="</s>")
    texts = jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in ("<s>Q</s>", "<s>Q</s>\n", "Q")])
    command = "data", "prepare", "data=text", f"data.paths={texts}", f"data.tokenizer={folder}"
    assert in_process(*command, "data.parse_special_tokens=true", "--out", tmp_path / "out").returncode == 0
    ids = memoryview((tmp_path / "out/00000.tokens").read_bytes()).cast("H").tolist()
    assert Tokenizer.load(str(folder)).decode(ids, with_special_tokens=True) == "<s>Q</s><s>Q</s>\n<s>Q</s>"
    assert "2 documents begin with the spelling of a special token" in in_process(*command).stdout
