"""However a corpus is cut and shared out, it gives the tokens that one pass through its files does."""

import gzip
import json
import pickle
import random

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from diloco_cli.data.files import local_file
from diloco_cli.data.manifest import read_manifest
from diloco_cli.data.preparation import parts, workers
from diloco_cli.data.preparation.tokenizing import PartTokenizer
from diloco_cli.data.readers.stretches import Stretch
from diloco_cli.data.sources import reader_for
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError
from support.command import in_process, result_of
from support.corpora import DOCUMENTS, counts_of, provided, saved, text_data, tokens_of, trained_tokenizer

LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS)
BYTES = Tokenizer.load("bytes")


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(parts, "_MIN_PART_BYTES", 5000)


@pytest.fixture
def corpus(tmp_path, small_parts):
    saved(tmp_path, LINES, "in/a.jsonl")
    for number, text in enumerate(DOCUMENTS[:60]):
        saved(tmp_path, text, f"in/b{number}.txt")
    return "data", "prepare", "data=text", f"data.paths={tmp_path / 'in'}"


def as_parquet(path):
    pyarrow.parquet.write_table(pyarrow.table({"text": DOCUMENTS}), path, row_group_size=7, compression="none")


FILES = {
    "lines.jsonl": (LINES, {}),
    "windows.jsonl": ("\ufeff" + LINES.replace("\n", "\r\n"), {}),
    "old-mac.jsonl": (LINES.replace("\n", "\r"), {}),
    "wide.jsonl": (LINES.encode("utf-16"), {}),
    "secretly-compressed.jsonl": (gzip.compress(LINES.encode(), 0), {}),
    "array.json": (json.dumps([{"text": text} for text in DOCUMENTS], indent=1), {}),
    "book.txt": ("\n\n" + "".join(DOCUMENTS).replace("\n", "\r\n"), {"end_token": "<bos>"}),
    "stories.txt": ("<|endoftext|>".join(DOCUMENTS), {"separator": "<|endoftext|>"}),
    "groups.parquet": (None, {}),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_in_parts_gives_the_tokens_and_counts_of_the_whole(name, small_parts, tmp_path):
    content, settings = FILES[name]
    path = saved(tmp_path, content or b"", name)
    if not content:
        as_parquet(path)
    assert len(parts.cut([local_file(path)], text_data(path, **settings))) > 5
    whole = settings | {"encoder_version": 1}
    assert tokens_of(path, **settings) == tokens_of(path, **whole)
    assert counts_of(path, **settings) == counts_of(path, **whole)
    can_be_entered = name in ("lines.jsonl", "windows.jsonl", "book.txt", "stories.txt", "groups.parquet")
    assert (len(provided(path, **settings).training[0].manifest.shards) > 5) == can_be_entered


@given(st.text("ab- \n", min_size=5, max_size=40), st.sampled_from(["--", "-a-", r"\n\n", None]), st.randoms())
def test_stretches_that_end_anywhere_read_each_document_once(tmp_path_factory, text, separator, chance):
    file = local_file(saved(tmp_path_factory.getbasetemp(), text))
    read = reader_for(text_data(file.path, separator=separator), BYTES)

    def documents(stretches):
        pieces = [piece for stretch in stretches for piece in read(stretch) if piece.text]
        return "".join("<" * piece.starts_document + piece.text for piece in pieces)

    edges = [0, *sorted(chance.sample(range(1, file.size), 3)), file.size]
    assert documents(map(Stretch, [file] * 4, edges, edges[1:])) == documents([Stretch(file)])


def test_a_bad_record_is_named_by_its_line_in_the_whole_file(small_parts, tmp_path):
    lines = LINES.splitlines()
    lines[249] = "{broken"
    path = saved(tmp_path, "\r\n".join(lines), "a.jsonl")
    with pytest.raises(InputError, match=r"^\S+a\.jsonl, line 250: invalid JSON[^\n]*$"):
        tokens_of(path)
    (warning,) = counts_of(path, skip_bad_records=True).warnings
    assert "a.jsonl, line 250: invalid JSON" in warning


def test_shares_in_any_order_and_with_one_lost_give_the_fingerprint_of_one_machine(corpus, tmp_path):
    alone = result_of(*corpus, "--out", tmp_path / "alone")
    shared = *corpus, "--out", tmp_path / "shared"
    done = [result_of(*shared, "--part", f"{index}/5") for index in random.Random(0).sample(range(5), 4)]
    assert 0 < sum(share["parts"] for share in done) < done[0]["all_parts"]
    assert (
        "holds no prepared data yet" in in_process("data", "prepare", "data=tokens", f"data.paths={shared[-1]}").stderr
    )

    kept = {file: file.stat().st_ino for file in (tmp_path / "shared").glob("*.tokens")}
    refused = in_process(*shared, "data.end_token=<bos>")
    assert (refused.returncode, "prepared with another tokenizer or other settings" in refused.stderr) == (2, True)
    assert result_of(*shared)["fingerprint"] == alone["fingerprint"]
    assert {file: file.stat().st_ino for file in kept} == kept
    assert {file.name for file in (tmp_path / "shared").iterdir()} == {
        file.name for file in (tmp_path / "alone").iterdir()
    }
    assert not list((tmp_path / "shared").glob("*.part"))


def test_after_a_file_is_mended_only_its_part_is_done_again(corpus, tmp_path):
    saved(tmp_path, b"\xff", "in/c.txt")
    assert "c.txt, line 1: not valid utf-8" in in_process(*corpus, "--out", tmp_path / "out").stderr
    first_shard = (tmp_path / "out/00000.tokens").stat().st_ino
    saved(tmp_path, "Mended.", "in/c.txt")
    assert result_of(*corpus, "--out", tmp_path / "out")["fingerprint"] == result_of(*corpus)["fingerprint"]
    assert (tmp_path / "out/00000.tokens").stat().st_ino == first_shard


@pytest.mark.parametrize("share", ["2/2", "1", "-1/2", "a/b", "0/0"])
def test_a_share_that_does_not_exist_is_refused(share, corpus):
    assert "must be I/N, with I from 0 to N - 1" in in_process(*corpus, f"--part={share}").stderr


def test_a_worker_gets_a_tokenizer_that_leaves_spelled_tokens_as_text(tmp_path):
    trained_tokenizer(tmp_path / "tokenizer.json")
    sent = PartTokenizer(text_data("x"), Tokenizer.load(str(tmp_path / "tokenizer.json")), 16, "folder")
    tokenizer = pickle.loads(pickle.dumps(sent)).encoder.tokenizer
    assert tokenizer.start not in tokenizer.encode(["a <|endoftext|>"])[0]


@pytest.mark.slow
def test_processes_give_the_same_folder_and_the_same_errors(corpus, tmp_path, monkeypatch):
    result_of(*corpus, "--out", tmp_path / "alone")
    monkeypatch.setattr(workers, "_BYTES_WORTH_A_PROCESS", 1)
    monkeypatch.setattr(workers, "usable_cores", lambda: 2)
    monkeypatch.setattr(PartTokenizer, "tokenize", None)  # in this process
    saved(tmp_path, b"\xff", "in/c.txt")
    assert "c.txt, line 1: not valid utf-8" in in_process(*corpus, "--out", tmp_path / "failed").stderr
    (tmp_path / "in/c.txt").unlink()
    result_of(*corpus, "--out", tmp_path / "out")
    assert read_manifest(str(tmp_path / "out")) == read_manifest(str(tmp_path / "alone"))
