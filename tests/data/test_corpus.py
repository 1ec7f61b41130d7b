from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from diloco_cli.data import cache
from diloco_cli.data.corpus import Corpus, Split
from diloco_cli.data.files import with_absolute_paths
from diloco_cli.data.order import BatchReader, DataOrder
from diloco_cli.errors import InputError
from support.corpora import corpus_of, saved
from support.specs import make_spec

TEXT = "".join(f"línea {number}\n" for number in range(3000))


def batch(corpus, positions, seed=0):
    return [row.tokens.tolist() for row in DataOrder(corpus, seed).rows(positions)]


@pytest.mark.parametrize("size", [1, 80])
def test_a_text_shorter_than_a_batch_is_refused(size, tmp_path):
    with pytest.raises(InputError, match=r"text\.txt has \d+ tokens: too few for one batch"):
        corpus_of(saved(tmp_path, b"x" * size)).check_fills(5)


def test_text_that_changed_under_a_run_is_refused(tmp_path):
    fingerprint = corpus_of(saved(tmp_path, TEXT)).fingerprint
    assert corpus_of(saved(tmp_path, TEXT, "moved.txt"), fingerprint=fingerprint)
    with pytest.raises(InputError, match="have changed since the run began"):
        corpus_of(saved(tmp_path, TEXT + "!"), fingerprint=fingerprint)


@given(st.integers(2, 3000), st.sampled_from([1, 64, 1000, 5000]), st.floats(0.001, 0.5))
def test_every_sequence_is_either_held_out_or_trained_on(count, seq_len, share):
    split = Split("", SimpleNamespace(tokens=count * seq_len + 1), seq_len, share)
    held_out = list(map(split.held_out_index, range(split.held_out)))
    assert sorted([*held_out, *map(split.training_index, range(split.training))]) == list(range(count))
    assert count * share / 2.1 - 1 <= len(held_out) <= count * share * 1.5 + 1
    assert held_out


def test_each_pass_has_every_training_sequence_once_in_a_new_seeded_order(tmp_path):
    corpus = corpus_of(saved(tmp_path, TEXT))
    (split,) = corpus.splits
    first, second = (batch(corpus, range(start, start + split.training)) for start in (0, split.training))
    assert sorted(first) == sorted(second)
    assert sorted(first + corpus.sample(10**9).tolist()) == sorted(corpus.sample(10**9, held_out=False).tolist())
    assert first != second
    assert first[:9] == batch(corpus, range(9)) != batch(corpus, range(9), seed=1)


def test_a_mixture_follows_its_weights_and_says_once_when_a_source_repeats(tmp_path):
    paths = saved(tmp_path, "a" * 40_000, "a.txt"), saved(tmp_path, "b" * 4000, "b.txt")
    corpus = corpus_of(*paths, weights=(1, 3), held_out=0.2)
    reader, notices, rows = BatchReader(DataOrder(corpus, 0), is_remote=True), [], []
    for start in range(0, 400, 40):
        rows += reader.batch(list(range(start, start + 40))).tolist()
        notices += [(start, source) for source in reader.newly_repeating]
        reader.read_ahead(list(range(start + 40, start + 80)) if start % 80 else [7])
    assert rows == batch(corpus, range(400))
    assert sum(row[5] == ord("b") for row in rows) == pytest.approx(300, abs=2)
    assert notices == [(240, str(paths[1]))]
    assert np.mean(corpus.sample(640)[:, 5] == ord("b")) == 0.75


def test_one_text_cannot_be_two_sources(tmp_path):
    paths = saved(tmp_path, TEXT, "a.txt"), saved(tmp_path, TEXT, "b.txt")
    with pytest.raises(InputError, match=r"a\.txt is in two of data\.paths"):
        corpus_of(tmp_path, paths[0], weights=(1, 1))
    with pytest.raises(InputError, match="has the same text as another"):
        corpus_of(*paths, weights=(1, 1))


@pytest.mark.parametrize(("name", "has_code"), [("stdlib", True), ("synthetic", False)])
def test_the_built_in_corpora(name, has_code):
    data = with_absolute_paths(make_spec(f"data={name}").data)
    corpus = Corpus(cache.provide(data, cache.tokenizer_of(data))[0], 128)
    sample = corpus.sample(65536)
    assert corpus.splits[0].tokens > 5_000_000
    assert sample.shape == (512, 129)
    assert (b"    def " in sample.astype(np.uint8).tobytes()) == has_code
