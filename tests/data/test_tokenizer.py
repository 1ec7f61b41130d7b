import json

import pytest
import tokenizers

from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError
from support.corpora import DOCUMENTS, provided, saved, tokens_of, trained_tokenizer


def test_text_that_spells_a_special_token_stays_text_and_a_start_must_be_known(tmp_path):
    path, text = tmp_path / "mine.json", saved(tmp_path, "a <|endoftext|> b <doc>")
    trained_tokenizer(path)
    assert tokens_of(text, tokenizer=str(path), format="text").count(0) == 1
    assert tokens_of(text, tokenizer=str(path), parse_special_tokens=True).count(0) == 2
    trained_tokenizer(path, specials=["<pad>", "<doc>"])
    with pytest.raises(InputError, match=r"Name one with data\.document_token"):
        provided(text, tokenizer=str(path))
    assert tokens_of(text, tokenizer=str(path), document_token="<doc>", format="text")[0] == 1


def test_dropout_is_turned_off_and_the_stored_tokenizer_is_still_the_same_one(tmp_path):
    library = trained_tokenizer(path := tmp_path / "tokenizer.json")
    expected = library.encode(DOCUMENTS[6]).ids
    library.model.dropout = 0.5
    library.save(str(path))
    data, (contents,), _ = provided(text := saved(tmp_path, DOCUMENTS[6]), tokenizer=str(path))
    assert tokens_of(text, tokenizer=str(path)) == [0, *expected]
    assert Tokenizer.stored(data.prepared[0]).fingerprint == contents.manifest.tokenizer_fingerprint


@pytest.mark.parametrize("template", ["<s> $A", "<s> $A </s>"])
def test_a_document_ends_in_the_end_of_text_token_where_that_is_not_the_start(template, tmp_path):
    library = trained_tokenizer(path := tmp_path / "tokenizer.json", specials=["<s>", "</s>"])
    library.post_processor = tokenizers.processors.TemplateProcessing(
        single=template, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    library.save(str(path))
    saved(tmp_path, json.dumps({"bos_token": "<s>", "eos_token": "</s>"}), "tokenizer_config.json")
    text = saved(tmp_path, f'{json.dumps({"text": "".join(DOCUMENTS)})}\n{{"text": ""}}\n{{"text": "b"}}', "a.jsonl")

    def markers(**settings):
        return [each for each in tokens_of(text, tokenizer=str(path), **settings) if each < 2]

    assert markers() == [0, 1, 0, 1]
    assert tokens_of(text, tokenizer=str(path))[-1] == 1
    assert markers(end_token=None) == [0, 0]
    with pytest.raises(InputError, match="end_token=<eos> is not a token"):
        markers(end_token="<eos>")
