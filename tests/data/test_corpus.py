import json
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from diloco_cli.data import copies, splits
from diloco_cli.data.corpus import Corpus
from diloco_cli.data.eval_sets import short_names
from diloco_cli.data.files import with_absolute_paths
from diloco_cli.data.order import BatchReader
from diloco_cli.data.preparation import cache
from diloco_cli.errors import InputError
from support.corpora import corpus_of, order_of, sample_of, saved
from support.specs import make_spec

TEXT = "".join(f"línea {number}\n" for number in range(3000))


def batch(corpus, positions, seed=0):
    return [row.tokens.tolist() for row in order_of(corpus, seed).rows(positions)]


@pytest.mark.parametrize(("size", "by"), [(1, "sequences"), (80, "sequences"), (1, "documents"), (75, "documents")])
def test_a_text_shorter_than_a_batch_is_refused(size, by, tmp_path):
    with pytest.raises(InputError, match=r"text\.txt has \d+ tokens: too few for one batch"):
        corpus_of(saved(tmp_path, b"x" * size), held_out_by=by).check_fills(5)


def test_text_that_changed_under_a_run_is_refused(tmp_path):
    fingerprint = corpus_of(saved(tmp_path, TEXT)).fingerprint
    assert corpus_of(saved(tmp_path, TEXT, "moved.txt"), fingerprint=fingerprint)
    with pytest.raises(InputError, match="have changed since the run began"):
        corpus_of(saved(tmp_path, TEXT + "!"), fingerprint=fingerprint)


def stream_of(ids):
    return SimpleNamespace(tokens=len(ids), read=lambda start, count: ids[start : start + count])


def every(sequences):
    return [row.tolist() for row in sequences.spread(10**9)]


@given(st.integers(2, 3000), st.sampled_from([1, 64, 1000, 5000]), st.floats(0.001, 0.5))
def test_every_sequence_is_either_held_out_or_trained_on(count, seq_len, share):
    starts = SimpleNamespace(tokens=count * seq_len + 1, read=lambda start, _: np.array([start]))
    split = splits.by_sequences(starts, seq_len, share)
    held_out, training = ([int(row[0]) // seq_len for row in each.spread(count)] for each in split[1::-1])
    assert sorted(held_out + training) == list(range(count))
    assert count * share / 2.1 - 1 <= len(held_out) <= count * share * 1.5 + 1
    assert held_out


@given(st.integers(1, 400), st.sampled_from([3, 40, 900]), st.floats(0.005, 0.5), st.integers(0, 9))
def test_held_out_spans_are_whole_documents_where_there_are_enough(documents, longest, share, seed):
    lengths = np.random.default_rng(seed).integers(2, longest, documents)
    ids = np.arange(1, lengths.sum() + 1)
    ids[starts := lengths.cumsum() - lengths] = 0
    spans, are_whole = splits.held_out_spans(stream_of(ids), share, start_token=0)
    edges, wanted = [edge for span in spans for edge in span], max(2, round(len(ids) * share))
    assert edges == sorted(edges)
    assert edges[-1] <= len(ids)
    assert wanted / 2 <= sum(end - begin for begin, end in spans) <= max(1.5 * wanted, len(ids) / 10)
    assert not are_whole or set(edges) <= {*starts, len(ids)}
    assert are_whole or wanted < 2 * longest or wanted > len(ids) / 4


@pytest.mark.parametrize("document", [50, 10**6], ids=["documents", "one long text"])
def test_no_token_is_on_both_sides_whatever_the_length_of_a_sequence(document):
    ids = np.arange(40_000)
    ids[::document] = 0
    sides = {}
    for seq_len in 1, 7, 64:
        split = splits.by_documents(stream_of(ids), seq_len, 0.1, start_token=0)
        sides[seq_len] = [{each for row in every(side) for each in row} - {0} for side in split[:2]]
        # Where text is missing, a document starts.
        assert all(b in (0, a + 1) or not a for side in split[:2] for row in every(side) for a, b in pairwise(row))
    training, held_out = sides[1]
    assert (training | held_out, training & held_out) == (set(ids.tolist()) - {0}, set())
    assert len(held_out) == pytest.approx(4000, rel=0.05)
    assert all(trained <= training and held <= held_out for trained, held in sides.values())


def test_the_split_into_documents_never_changes():
    ids = np.random.default_rng(0).integers(200, size=100_000)
    assert splits.held_out_spans(stream_of(ids), 0.03, start_token=0) == ([(24827, 26347), (74277, 75993)], True)
    assert splits.held_out_spans(stream_of(ids), 0.03, start_token=999) == ([(24250, 25750), (74250, 75750)], False)


def test_sets_get_the_shortest_names_that_tell_them_apart():
    paths = "/a/news/test.txt", "/a/code/test.txt", "/a/val/*.jsonl", "/a/books"
    assert short_names(paths) == ["news/test.txt", "code/test.txt", "val/*.jsonl", "books"]


def test_each_pass_has_every_training_sequence_once_in_a_new_seeded_order(tmp_path):
    corpus = corpus_of(saved(tmp_path, TEXT), held_out_by="sequences")
    size = corpus.sources[0].split.training.size
    first, second = (batch(corpus, range(start, start + size)) for start in (0, size))
    assert sorted(first) == sorted(second)
    assert sorted(first + sample_of(corpus).tolist()) == sorted(sample_of(corpus, held_out=False).tolist())
    assert first != second
    assert first[:9] == batch(corpus, range(9)) != batch(corpus, range(9), seed=1)


def test_a_mixture_follows_its_weights_and_says_once_when_a_source_repeats(tmp_path):
    paths = saved(tmp_path, "a" * 40_000, "a.txt"), saved(tmp_path, "b" * 4000, "b.txt")
    corpus = corpus_of(*paths, weights=(1, 3), held_out=0.2)
    reader, notices, rows = BatchReader(order_of(corpus)), [], []
    for start in range(0, 400, 40):
        rows += reader.batch(list(range(start, start + 40))).tolist()
        notices += [(start, source) for source in reader.newly_repeating]
        reader.read_ahead(list(range(start + 40, start + 80)) if start % 80 else [7])
    assert rows == batch(corpus, range(400))
    assert sum(row[5] == ord("b") for row in rows) == pytest.approx(300, abs=2)
    assert notices == [(240, str(paths[1]))]
    assert np.mean(sample_of(corpus, 640)[:, 5] == ord("b")) == 0.75


def test_one_text_cannot_be_two_sources(tmp_path):
    paths = saved(tmp_path, TEXT, "a.txt"), saved(tmp_path, TEXT, "b.txt")
    with pytest.raises(InputError, match=r"a\.txt is in two of data\.paths"):
        corpus_of(tmp_path, paths[0], weights=(1, 1))
    with pytest.raises(InputError, match=r"has the same text as .*a\.txt"):
        corpus_of(*paths, weights=(1, 1))


@pytest.mark.parametrize(("name", "has_code"), [("stdlib", True), ("synthetic", False)])
def test_the_built_in_corpora(name, has_code):
    data = with_absolute_paths(make_spec(f"data={name}").data)
    corpus = Corpus(cache.provide(data, cache.tokenizer_of(data), 257, 128).data, 128)
    sample = sample_of(corpus, 65536)
    assert corpus.sources[0].stream.tokens > 5_000_000
    assert sample.shape == (512, 129)
    assert (b"    def " in sample.astype(np.uint8).tobytes()) == has_code


def documents_in(rows):
    """The whole ones in consecutive sequences of bytes."""
    ids = [token for row in rows for token in row[1:]]
    return "".join("\0" if token == 256 else chr(token) for token in ids).split("\0")[:-1]


def records(folder, texts, name="a.jsonl"):
    return saved(folder, "".join(json.dumps({"text": text}) + "\n" for text in texts), name)


NOTES = [f"Note {number} on the tide." for number in range(400)]


@pytest.mark.parametrize("chunk", [7, 2**22])
@pytest.mark.parametrize("is_mixture", [False, True])
def test_a_held_out_document_that_is_also_trained_on_is_not_evaluated_on(is_mixture, chunk, tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "_CHUNK_TOKENS", chunk)
    paths = records(tmp_path, NOTES), records(tmp_path, [*NOTES[::2], *map(str.upper, NOTES[:300])], "b.jsonl")
    settings = {"seq_len": 1, "held_out": 0.3, "weights": (1, 1) if is_mixture else None}
    corpus = corpus_of(*paths, **settings)
    trained = {text for source in corpus.sources for text in documents_in(every(source.split.training))}
    held_out = {text for source in corpus.sources for text in documents_in(every(source.split.held_out))}
    assert len(held_out & trained) > 10
    evaluated = set(documents_in(sample_of(corpus).tolist()))
    assert evaluated & trained == set()
    assert len((held_out - trained) ^ evaluated) <= 2  # where one source's sample ends and the next begins

    def resumed(**recorded):
        return sample_of(corpus_of(*paths, **settings, fingerprint=corpus.fingerprint, **recorded)).tolist()

    assert resumed(has_held_out_copies=True) == sample_of(corpus).tolist()
    assert resumed() == [row for source in corpus.sources for row in every(source.split.held_out)]


@pytest.mark.parametrize("by", ["documents", "sequences"])
def test_a_text_that_is_there_twice_has_nothing_to_hold_out(by, tmp_path):
    once = corpus_of(saved(tmp_path, TEXT, "in/a.txt"), held_out_by=by)
    assert sample_of(once).tolist() == every(once.sources[0].split.held_out)
    saved(tmp_path, TEXT, "in/a copy.txt")
    with pytest.raises(InputError, match=r"also occurs in the training text.*data\.eval_paths"):
        sample_of(corpus_of(tmp_path / "in", held_out_by=by), 1000)
