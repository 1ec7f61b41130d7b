"""Files as people bring them."""

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import tarfile

import backports.zstd
import fsspec
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import tokenizers
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given
from hypothesis import strategies as st

from diloco_cli.data import files, text
from diloco_cli.data.readers import json_records, pieces, plain_text, records
from diloco_cli.errors import InputError
from support.corpora import DOCUMENTS, counts_of, provided, saved, text_data, tokens_of, trained_tokenizer

START = 256
TEXT = "".join(DOCUMENTS)
LINES = "".join(json.dumps({"id": n, "text": each}, ensure_ascii=False) + "\n" for n, each in enumerate(DOCUMENTS))


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def zstd_with_longest_window(content):
    """As `zstd --long=31` writes from a pipe: the frame asks for a window of 2 GiB."""
    options = {backports.zstd.CompressionParameter.window_log: 31}
    archive = io.BytesIO()
    with backports.zstd.open(archive, "w", options=options) as file:
        file.write(content)
    return archive.getvalue()


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), content := io.BytesIO(), row_group_size=70)
    return content.getvalue()


def feather(**columns):
    pyarrow.feather.write_feather(pyarrow.table(columns), content := io.BytesIO(), chunksize=70)
    return content.getvalue()


def table(header=("id", "text"), rows=None, **dialect):
    csv.writer(content := io.StringIO(), **dialect).writerows([header, *(rows or enumerate(DOCUMENTS))])
    return content.getvalue()


def tar():
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return content.getvalue()


RECORDS = [{"text": each} for each in DOCUMENTS]


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    """So that characters, line ends and records straddle them."""
    monkeypatch.setattr(text, "BLOCK_BYTES", 1001)


SAVINGS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
    "blank lines at the ends": lambda text: f"\n \n{text}\n\n".encode(),
    "gzip in two members": lambda text: gzip.compress(text[:99].encode()) + gzip.compress(text[99:].encode()),
    "zstd in two frames": lambda text: zstd(text[:99].encode()) + zstd(text[99:].encode()),
    "pzstd": lambda text: b"\x50\x2a\x4d\x18\0\0\0\0" + zstd(text.encode()),
    "zstd --long=31": lambda text: zstd_with_longest_window(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode(), compresslevel=1),
    "xz": lambda text: lzma.compress(text.encode()),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_however_a_file_is_saved_it_gives_the_same_tokens(saving, tmp_path):
    assert tokens_of(saved(tmp_path, SAVINGS[saving](TEXT), "été [1].TXT")) == [START, *TEXT.encode()]
    expected = [token for each in DOCUMENTS for token in (START, *each.encode())]
    assert tokens_of(saved(tmp_path, SAVINGS[saving](LINES), "my data.JSONL.GZ")) == expected
    assert tokens_of(saved(tmp_path, SAVINGS[saving](table(lineterminator="\n")), "my data.CSV")) == expected
    assert tokens_of(saved(tmp_path, SAVINGS[saving](json.dumps(RECORDS, indent=1)), "my data.json")) == expected


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("blank.jsonl", LINES.replace("}\n", "}\n\n"), {}),
        ("joined.ndjson", LINES.replace("}\n", "}\n\ufeff"), {}),
        ("latin.jsonl", LINES.encode("latin-1"), {"encoding": "latin-1"}),
        ("nan.json", LINES.replace('{"id"', '{"score": NaN, "title": "\\ud83d", "id"'), {}),
        ("named.dat", LINES, {"format": "jsonl"}),
        ("nested.jsonl", "\n".join(json.dumps({"a": {"b": each}}) for each in DOCUMENTS), {"field": "a.b"}),
        ("rows.PARQUET", parquet(id=range(300), body=DOCUMENTS), {"field": "body"}),
        ("part-00000", parquet(text=DOCUMENTS), {}),
        ("capital.parquet", parquet(Text=DOCUMENTS), {}),
        ("capital.jsonl", LINES.replace('"text"', '"TEXT"'), {}),
        ("a.jsonl-00001-of-00008", LINES, {}),
        ("a.jsonl.aa.gz", gzip.compress(LINES.encode()), {}),
        ("one-line.json", json.dumps(RECORDS), {}),
        ("two-arrays.json", json.dumps(RECORDS[:9]) + json.dumps(RECORDS[9:]), {}),
        ("strings.json", json.dumps(DOCUMENTS), {}),
        ("jq.jsonl", "\n".join(json.dumps(each, indent=2) for each in RECORDS), {}),
        ("rows.feather", feather(id=range(300), text=DOCUMENTS), {}),
        ("no-extension", feather(a=[{"b": each} for each in DOCUMENTS]), {"field": "a.b"}),
        ("semicolons.csv", table(delimiter=";"), {}),
        ("tabs.csv", table(delimiter="\t"), {}),
        ("tabs.tsv", table(delimiter="\t", quoting=csv.QUOTE_ALL), {}),
        ("hint.csv", "sep=;\r\n" + table(delimiter=";"), {}),
        ("title.csv", '"Notes, 2026",\r\n,\r\n' + table(), {}),
        ("capital.csv", table(("ID", " Text ")), {}),
        ("gaps.csv", table().replace('"\r\n', '"\r\n\r\n,\r\n'), {}),
        ("padded.csv", table(lineterminator=",,\r\n"), {}),
        ("spaced.csv", table().replace(',"', ', "').replace("id,", "id, "), {}),
        ("single.csv", table(["text"], [[each] for each in DOCUMENTS]), {}),
        ("joined.csv", table(rows=[(0, DOCUMENTS[0])]) + "\ufeff" + table(rows=enumerate(DOCUMENTS[1:])), {}),
        ("pandas.tsv", table(("", "text"), delimiter="\t"), {}),
        (
            "wrapped.csv",
            table(("Stars\n(1-5)", "title", "text", "note"), [(5, "T", each, "") for each in DOCUMENTS]),
            {},
        ),
        ("excel.csv", table(delimiter=";").encode("cp1252"), {"encoding": "cp1252"}),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_records_in_any_form_give_the_same_tokens(name, content, settings, tmp_path):
    assert tokens_of(saved(tmp_path, content, name), **settings) == tokens_of(saved(tmp_path, LINES, "clean.jsonl"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", TEXT.encode() + b"caf\xe9\n", "a.txt, line 1198: not valid utf-8 (invalid continuation byte). Name"),
        ("b.txt", TEXT.encode("utf-16-le"), "b.txt, line 1: it has a NUL byte, so it is damaged, binary or not"),
        ("c.txt.gz", gzip.compress(TEXT.encode())[:-20], "the gzip archive is truncated or damaged"),
        ("d.txt.zst", zstd(TEXT.encode())[:-20], "the zstd archive is truncated or damaged"),
        ("e.jsonl", LINES + '{"id": 1, "body": "x"}', "line 301: there is no field text. Those present: id, body."),
        ("f.jsonl", '{"text": "a"}\n\n{"text": "b', "f.jsonl, line 3: invalid JSON (Unterminated string"),
        ("g.json", json.dumps(RECORDS, indent=2)[:-2], "line 901: invalid JSON (expected , or ] after a record)"),
        ("g2.json", json.dumps(RECORDS, indent=2).replace('"Document 200', "x"), "line 603: invalid JSON (Expecting"),
        ("h.json", '[[{"text": "a"}]]', "line 1: data.field=text needs an object, but this is an array"),
        ("p.csv", table(("id", "body")), "there is no field text. Those present: id, body."),
        ("q.csv", "kind,body\ntext,a\ntext,b\n", "there is no field text. Those present: kind, body."),
        ("q2.csv", ",kind,body\n0,text,a\n", "there is no field text. Those present: , kind, body."),
        ("h2.jsonl", '["2+2?", "4"]\n["3+3?", "6"]', "line 2: its records are arrays"),
        ("n.parquet.gz", gzip.compress(parquet(text=["a"])), "is parquet inside gzip. Decompress it first."),
        ("r.csv", 'id,text\n1,"a\nb"\n2,c, d\n', "line 4: it has 3 cells, and the header 2."),
        ("s.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3: invalid CSV (unexpected end of data)."),
        ("t.tsv", 'id\ttext\n1\t"Go" he said\n', "set data.csv_quotes=false"),
        ("u.csv", "text,text\na,b\n", "two columns are named text"),
        ("v.arrow", feather(text=DOCUMENTS)[:-20], "not Arrow, or truncated or damaged"),
        ("w.tar.gz", tar(), "is a tar archive. Unpack it"),
        ("x.parquet", "version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        ("y.pdf", "%PDF-1.4\nall of it ASCII", "is a PDF"),
        ("i.jsonl", '{"text": ["a"]}', "line 1: the field text holds an array, not text"),
        ("j.jsonl", '{"text": "\\ud83d"}', "line 1: \\ud83d is half of a surrogate pair"),
        ("k.jsonl", '{"text": "a", "b": ' + "[" * 600 + "]" * 600 + "}", "nested more than 500 deep"),
        ("l.jsonl", "[" * 100_000, "line 1: the JSON is nested more than 500 deep"),
        ("none.jsonl", '{"text": ""}', "holds no text. Empty documents: 1."),
        ("m.parquet", parquet(id=[1], body=["a"]), "there is no field text. Those present: id, body."),
        ("n.parquet", parquet(text=DOCUMENTS)[:-20], "not Parquet, or truncated or damaged"),
        ("o.parquet", parquet(text=[1]), "o.parquet, row 1: the field text holds a number"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_a_broken_file_is_named_with_the_line_and_the_cause(name, content, message, tmp_path):
    with pytest.raises(InputError) as raised:
        provided(saved(tmp_path, content, name))
    (problem,) = raised.value.problems
    assert name in problem
    assert message in problem


def test_one_column_may_hold_bare_commas_and_tabs_may_stand_beside_bare_quotes(tmp_path):
    assert tokens_of(saved(tmp_path, "text\na, b; c\n", "a.csv")) == [START, *b"a, b; c"]
    assert tokens_of(saved(tmp_path, 'id\ttext\n1\t"Go" now\n', "a.tsv"), csv_quotes=False) == [START, *b'"Go" now']


@pytest.mark.parametrize(
    "content",
    [
        'id\ttext\n1\t"Go\n2\tsix feet 2"\n',
        'text\tid\n"Go\t1\n\nsix feet 2"\t2\n',
        'text\tnote\n"Go"\t"a\nsix feet 2\tb"\n',
        'text\n"Go\nsix feet 2"\n',
    ],
    ids=["last column", "first column", "other column", "only column"],
)
def test_rows_that_a_stray_quote_would_join_are_refused_until_the_user_says_which_it_is(content, tmp_path):
    path = saved(tmp_path, content, "a.tsv")
    assert counts_of(path, csv_quotes=True).documents == 1
    assert counts_of(path, csv_quotes=False).documents == 2
    with pytest.raises(InputError, match=r"a\.tsv, line 2: a quotation mark joins .*csv_quotes=false.*csv_quotes=true"):
        provided(path)


def test_every_kind_of_bad_record_can_be_skipped_and_is_counted(tmp_path):
    bad = b'{"text": "cut\n{"body": 1}\n{"text": 1}\n{"text": "\\ud83d"}\n{"text": "caf\xe9"}\n\0\0\0\n'
    path = saved(tmp_path, bad + LINES.encode(), "a.jsonl")
    assert tokens_of(path, skip_bad_records=True) == tokens_of(saved(tmp_path, LINES, "clean.jsonl"))
    counts = counts_of(path, skip_bad_records=True)
    assert (counts.bad_records, len(counts.warnings), counts.more_warnings) == (6, 5, 1)
    with pytest.raises(InputError, match=r"holds no text.*\n.*there is no field txt"):
        provided(tmp_path / "clean.jsonl", skip_bad_records=True, field="txt")


def test_a_run_of_the_first_release_reads_its_files_as_it_did(tmp_path):
    pointer = "version https://git-lfs.github.com/spec/v1\n"
    for name, content in {"README.md": "r\n", "a.csv": "text\na\n", "b.jsonl.00": '"b"\n', "c.txt": pointer}.items():
        saved(tmp_path, content, name)
    expected = [START, *b"r\n", START, *b"text\na\n", START, *b'"b"\n', START, *pointer.encode()]
    assert tokens_of(tmp_path, reader_version=1, exclude=()) == expected


def test_bad_files_are_named_together_and_so_are_empty_globs(tmp_path):
    for name in "ab":
        saved(tmp_path, b"caf\xe9\n", f"{name}.txt")
    with pytest.raises(InputError, match=r"a.txt, line 1.*\n.*b.txt, line 1"):
        provided(tmp_path)
    with pytest.raises(InputError, match=r"\*.md matches no file.\n.*absent matches no file"):
        provided(tmp_path, tmp_path / "*.md", tmp_path / "absent")


def test_an_endless_line_and_a_bomb_are_refused_at_their_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 10_000)
    monkeypatch.setattr(text, "UNCHECKED_BYTES", 10_000)
    with pytest.raises(InputError, match="line 2: the record has over 10,000 characters"):
        provided(saved(tmp_path, '{"text": "a"}\n{"text": "' + "a" * 20_000, "long.jsonl"))
    with pytest.raises(InputError, match="line 2: the record has over 10,000 characters"):
        provided(saved(tmp_path, '[\n"' + "a" * 40_000, "long.json"))
    with pytest.raises(InputError, match="line 2: the record has over 10,000 characters"):
        provided(saved(tmp_path, 'text\n"' + "a\n" * 20_000, "long.csv"))
    with pytest.raises(InputError, match="expands more than 50 times"):
        provided(saved(tmp_path, feather(text=["a" * 9000] * 70), "bomb.arrow"), max_expansion=50)
    bomb = saved(tmp_path, zstd(b"a\n" * 500_000), "bomb.txt.zst")
    with pytest.raises(InputError, match="expands more than 500 times"):
        provided(bomb)
    assert len(tokens_of(bomb, max_expansion=1e6)) == 1_000_001


def test_empty_documents_are_counted_and_each_file_is_read_once(tmp_path):
    records = '{"text": ""}\n{"text": null}\n{"text": " "}\n{"text": "c"}'
    for name, content in {"b.txt": "bb", "a/deep.txt": "a", "c.jsonl": records, "d.txt": "", ".git/HEAD": "\0"}.items():
        saved(tmp_path, content, name)
    assert tokens_of(tmp_path, tmp_path / "*.txt") == [START, *b"a\n", START, *b"bb\n", START, *b"c"]
    assert tokens_of(tmp_path / "*") == tokens_of(tmp_path)
    counts = counts_of(tmp_path)
    assert (counts.files, counts.documents, counts.empty_documents) == (4, 3, 4)


@given(st.lists(st.text("ab \n.", max_size=30), max_size=8))
def test_a_document_is_cut_alike_however_it_arrives_and_loses_nothing(blocks):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "PIECE_CHARACTERS", 3)
        patch.setattr(pieces, "MAX_PIECE_CHARACTERS", 7)
        cut = list(pieces.of_document(plain_text.with_tidy_ends(blocks, "\n")))
        assert cut == list(pieces.of_document(plain_text.with_tidy_ends(["".join(blocks)], "\n")))
    assert "".join(piece.text for piece in cut).strip() == "".join(blocks).strip()
    assert [piece.starts_document for piece in cut] == [True] + [False] * (len(cut) - 1)
    assert [piece.ends_document for piece in cut] == [False] * (len(cut) - 1) + [True]


@given(st.lists(st.text("ab-\n", max_size=12), max_size=8))
def test_a_separator_is_found_however_the_text_arrives(blocks):
    found = [piece.text.strip() for piece in plain_text.read("", blocks, text_data("x", separator=r"-\n-"))]
    assert found == [each.strip() for each in "".join(blocks).split("-\n-")]


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(), lambda inner: st.lists(inner, max_size=3), max_leaves=4
)


@given(
    st.lists(st.tuples(st.text(min_size=1), JSON_VALUES), max_size=4), st.integers(1, 30), st.sampled_from([None, 2])
)
def test_a_json_array_is_read_however_it_arrives(rows, size, indent):
    spelled = json.dumps([{"other": other, "text": each} for each, other in rows], indent=indent)
    blocks = (spelled[start : start + size] for start in range(0, len(spelled), size))
    found = [piece.text for piece in json_records.read("", blocks, text_data("x"), records.TextField("text"))]
    assert found == [each if each.strip() else "" for each, _ in rows]


@pytest.mark.parametrize("prefix", ["", " "])
def test_a_long_file_gets_the_tokens_that_the_library_gives_it_whole(prefix, tmp_path):
    library = trained_tokenizer(tmp_path / "tokenizer.json")
    library.normalizer = tokenizers.normalizers.Prepend(prefix) if prefix else None
    expected = library.encode(TEXT).ids
    library.enable_truncation(10)
    library.save(str(tmp_path / "tokenizer.json"))
    assert len(TEXT) > 2 * pieces.MAX_PIECE_CHARACTERS
    assert tokens_of(saved(tmp_path, TEXT), tokenizer=str(tmp_path / "tokenizer.json")) == [0, *expected]


class Bucket(MemoryFileSystem):
    """As an object store: it cannot rename, or append."""

    protocol = "bucket"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("bucket://"))

    def mv(self, *_, **__):
        raise NotImplementedError

    def _open(self, path, mode="rb", **settings):
        assert mode in ("rb", "wb")
        return super()._open(path, mode, **settings)


def test_files_are_read_from_a_url_and_prepared_to_one(tmp_path):
    fsspec.register_implementation("bucket", Bucket, clobber=True)
    Bucket().pipe_file("bucket://b/in/a.jsonl.gz", gzip.compress(LINES.encode()))
    expected = tokens_of(saved(tmp_path, LINES, "clean.jsonl"))
    for pattern in ("bucket://b/in/*.gz", "bucket://b/in", "bucket://b/in/a.jsonl.gz"):
        assert tokens_of(pattern, cache="bucket://b/cache") == expected
    assert len(Bucket().glob("bucket://b/cache/*/manifest.json")) == 1


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("in", ["in/a.txt", "in/more/b.txt"]),
        ("in/*", ["in/a.txt", "in/more/b.txt"]),
        ("in/**/*.txt", ["in/a.txt", "in/more/b.txt"]),
        ("in/.ipynb_checkpoints", ["in/.ipynb_checkpoints/a.txt"]),
        ("in/.*.txt", ["in/.c.txt"]),
        ("in/.c.txt", ["in/.c.txt"]),
    ],
)
def test_hidden_files_and_folders_are_skipped_in_a_bucket_as_on_a_disk(pattern, expected, tmp_path):
    for name in "a.txt", "more/b.txt", ".c.txt", ".ipynb_checkpoints/a.txt", ".ipynb_checkpoints/.git/d.txt":
        saved(tmp_path, "text", f".home/in/{name}")
        MemoryFileSystem().pipe_file(f"{tmp_path}/.home/in/{name}", b"text")
    for root in tmp_path, f"memory://{tmp_path}":
        assert [file.path.partition(".home/")[2] for file in files.expand(f"{root}/.home/{pattern}")] == expected
