"""Tokens that are read where they lie."""

from pathlib import Path

import numpy as np
import pytest

from diloco_cli.data.corpus import Corpus
from diloco_cli.data.files import with_absolute_paths
from diloco_cli.data.preparation import cache
from diloco_cli.data.shards import TokenShards
from diloco_cli.errors import InputError, TokensLost
from diloco_cli.store.paths import location_of
from support.command import result_of
from support.corpora import DOCUMENTS, order_of, saved, tokens_of
from support.specs import make_spec
from support.token_files import datatrove, megatron, sparse_corpus

IDS = [[*text.encode(), 256] for text in DOCUMENTS]
STREAM = np.concatenate(IDS).tolist()


def provided(path, **settings):
    data = make_spec("data=tokens", "data.paths=x", "data.tokenizer=bytes").data
    data = with_absolute_paths(data.model_copy(update={"paths": (str(path),), **settings}))
    return cache.provide(data, cache.tokenizer_of(data), vocab_size=257, seq_len=16)


def opened(path, **settings):
    return TokenShards(provided(path, **settings).data.prepared[0])


@pytest.mark.parametrize(
    ("write", "dtype"), [(megatron, "<u2"), (megatron, "<i4"), (datatrove, "<u2"), (datatrove, "<u4")]
)
def test_files_are_one_stream_with_the_type_that_their_index_gives_and_no_copy(write, dtype, tmp_path):
    write(tmp_path / "a", IDS[:100], dtype)
    write(tmp_path / "b", IDS[100:], dtype)
    (contents,) = provided(tmp_path).training
    shards = TokenShards(contents.folder)
    assert shards.read(0, shards.tokens).tolist() == STREAM
    assert (contents.manifest.counts.documents, contents.left_out, contents.manifest.counts.warnings) == (300, {}, ())
    assert list(Path(contents.folder).glob("*.tokens")) == []


def test_megatrons_files_can_be_named_without_their_ending_and_copied_on_request(tmp_path):
    megatron(tmp_path / "web_text_document", IDS, "<i4")
    assert opened(tmp_path / "web_text_document").tokens == len(STREAM)
    data = "data=tokens", f"data.paths={tmp_path}/web_text_document.bin", "data.tokenizer=bytes"
    result_of("data", "prepare", *data, "--out", tmp_path / "copy")
    (tmp_path / "web_text_document.bin").unlink()
    assert TokenShards(str(tmp_path / "copy")).read(0, len(STREAM)).tolist() == STREAM


def test_a_copy_for_another_machine_has_the_same_tokens_and_fingerprint(tmp_path):
    megatron(tmp_path / "a", IDS, "<i4")
    original = opened(tmp_path / "a")
    original.copy_to(location_of(tmp_path / "copy"))
    (tmp_path / "a.bin").unlink()
    copy = TokenShards(str(tmp_path / "copy"))
    assert (copy.read(0, copy.tokens).tolist(), copy.manifest.fingerprint) == (STREAM, original.manifest.fingerprint)


@pytest.mark.parametrize(
    ("write", "name", "change", "message"),
    [
        (megatron, "a.bin", lambda content: content[:-2], "a.bin is truncated"),
        (megatron, "a.idx", lambda content: content[:40], "a.idx is truncated or damaged"),
        (datatrove, "a.ds", lambda content: content[:-2], "a.ds is truncated"),
        (datatrove, "a.ds.loss", lambda _: b"\1", "a.ds.loss says which tokens to train on"),
        (megatron, "a.bin", lambda content: b"\1\2" + content[2:], "token 1: the id 513 is not among the 257"),
    ],
)
def test_a_file_that_does_not_match_its_index_or_the_tokenizer_is_refused(write, name, change, message, tmp_path):
    write(tmp_path / "a", IDS)
    file = tmp_path / name
    file.write_bytes(change(file.read_bytes() if file.exists() else b""))
    with pytest.raises(InputError, match=message):
        provided(tmp_path)


def test_a_bad_id_far_into_a_file_is_never_trained_on(tmp_path):
    megatron(tmp_path / "a", [*IDS, [-1, 256]], "<i4")
    with pytest.raises(TokensLost, match=rf"a\.bin, token {len(STREAM) + 1:,}: the id -1"):
        opened(tmp_path).read(len(STREAM) - 5, 7)


def test_documents_with_nothing_between_them_get_a_warning(tmp_path):
    megatron(tmp_path / "a", [document[:-1] for document in IDS])
    assert "seems to have no <bos> between its documents" in opened(tmp_path).manifest.counts.warnings[0]


def test_a_glob_of_prepared_folders_is_one_source_without_the_held_out_one(tmp_path):
    texts = [saved(tmp_path, "".join(DOCUMENTS[number::3]), f"{number}.txt") for number in range(3)]
    for number, text in enumerate(texts):
        result_of("data", "prepare", "data=text", f"data.paths={text}", "--out", tmp_path / f"tokens/{number}")
    shards = opened(tmp_path / "tokens/*", tokenizer=None, eval_paths=(str(tmp_path / "tokens/1"),))
    assert shards.read(0, shards.tokens).tolist() == tokens_of(texts[0], texts[2])
    with pytest.raises(InputError, match=r"every file in \S+tokens/1 is left out for being in data.eval_paths"):
        opened(tmp_path / "tokens/1", tokenizer=None, eval_paths=(str(tmp_path / "tokens/*"),))

    (tmp_path / "tokens/2/00000.tokens").write_bytes(bytes((tmp_path / "tokens/2/00000.tokens").stat().st_size))
    with pytest.raises(TokensLost, match=r"2/00000\.tokens has changed"):
        shards.read(shards.tokens - 1, 1)
    result_of("data", "prepare", "data=text", f"data.paths={texts[0]}", "--out", tmp_path / "tokens/3")
    with pytest.raises(InputError, match=r"tokens/3 has the same tokens as \S+tokens/0"):
        provided(tmp_path / "tokens/*")


def test_the_order_reaches_all_of_a_corpus_of_more_than_2_to_the_32_sequences(tmp_path):
    sparse_corpus(tmp_path / "in", files=9, tokens_per_file=2**30)
    corpus = Corpus(provided(tmp_path / "in", held_out_by="sequences").data, seq_len=1)
    assert corpus.is_too_large_to_search
    assert [len(row.tokens) for row in order_of(corpus).rows([0, 2**33])] == [2, 2]
