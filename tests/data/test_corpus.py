import gzip

import numpy as np
import pytest

from diloco_cli.data.corpus import DOCUMENT_START, Corpus
from diloco_cli.data.order import Order
from diloco_cli.errors import InputError
from support.specs import make_spec

TEXT = "".join(f"línea {number}\n" for number in range(3000))


def corpus_of(*paths, seq_len=16, **settings):
    data = make_spec("data=text", "data.paths=x").data.model_copy(update={"paths": tuple(map(str, paths)), **settings})
    return Corpus(data, seq_len)


def saved(tmp_path, content, name="text.txt"):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_bytes(content)
    return tmp_path / name


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (TEXT.encode("utf-8-sig"), "utf-8"),
        (TEXT.encode("utf-16"), "utf-8"),
        (TEXT.encode("utf-32"), "utf-8"),
        (TEXT.replace("\n", "\r\n").encode(), "utf-8"),
        (TEXT.encode("latin-1"), "latin-1"),
    ],
    ids=["bom", "utf-16", "utf-32", "crlf", "latin-1"],
)
def test_files_as_people_save_them_give_the_same_tokens(content, encoding, tmp_path):
    clean = corpus_of(saved(tmp_path, TEXT.encode()))
    assert corpus_of(saved(tmp_path, content, "été [1].TXT"), encoding=encoding).fingerprint == clean.fingerprint


def test_every_bad_file_is_named_with_its_cause(tmp_path):
    saved(tmp_path, b"fine\nfine\ncaf\xe9\n", "a.txt")
    saved(tmp_path, gzip.compress(TEXT.encode()), "b.txt.gz")
    with pytest.raises(InputError) as raised:
        corpus_of(tmp_path, tmp_path / "*.md")
    missing, latin, binary = raised.value.problems
    assert "*.md matches no file" in missing
    assert "a.txt, line 3: not valid utf-8" in latin
    assert "data.encoding" in latin
    assert "b.txt.gz is not utf-8 text" in binary


def test_folders_and_globs_give_each_file_once_as_a_document(tmp_path):
    for name, content in {"b.txt": b"bb", "a/deep.txt": b"aaa", "empty.txt": b"", ".git/HEAD": b"\0"}.items():
        saved(tmp_path, content, name)
    corpus = corpus_of(tmp_path, tmp_path / "*.txt", seq_len=6)
    assert corpus.sequences(np.array([0])).tolist() == [[DOCUMENT_START, *b"aaa", DOCUMENT_START, *b"bb"]]


@pytest.mark.parametrize("size", [0, 10, 80])
def test_a_text_shorter_than_a_batch_is_refused(size, tmp_path):
    with pytest.raises(InputError, match="too few for one batch"):
        corpus_of(saved(tmp_path, b"x" * size)).check_fills(5)


def test_text_that_changed_under_a_run_is_refused(tmp_path):
    fingerprint = corpus_of(saved(tmp_path, TEXT.encode())).fingerprint
    with pytest.raises(InputError, match="has changed"):
        corpus_of(saved(tmp_path, TEXT.encode() + b"!"), fingerprint=fingerprint)


@pytest.mark.parametrize("share", [0.02, 0.3, 0.5])
def test_held_out_text_is_never_trained_on(share, tmp_path):
    corpus = corpus_of(saved(tmp_path, TEXT.encode()), held_out=share)
    assert not set(corpus.held_out) & set(corpus.training)
    assert len(corpus.held_out) + len(corpus.training) == (corpus.tokens - 1) // 16
    assert len(corpus.held_out) / (corpus.tokens / 16) == pytest.approx(share, rel=0.25)


def test_each_pass_has_every_training_sequence_once_in_a_new_seeded_order(tmp_path):
    corpus = corpus_of(saved(tmp_path, TEXT.encode()))
    count = len(corpus.training)
    first, second = (Order(corpus, seed=0).batch(range(start, start + count)).tolist() for start in (0, count))
    assert sorted(first) == sorted(second) == sorted(corpus.sequences(corpus.training).tolist())
    assert first != second
    assert first[:9] == Order(corpus, seed=0).batch(range(9)).tolist() != Order(corpus, seed=1).batch(range(9)).tolist()


def test_the_default_corpus_is_python_source():
    corpus = Corpus(make_spec().data, 128)
    sample = corpus.held_out_sample(65536)
    assert corpus.tokens > 5_000_000
    assert sample.shape == (512, 129)
    assert b"    def " in sample.astype(np.uint8).tobytes()
