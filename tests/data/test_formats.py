"""Files as people bring them."""

import bz2
import codecs
import gzip
import io
import json
import lzma

import fsspec
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given
from hypothesis import strategies as st

from diloco_cli.data import formats, text
from diloco_cli.errors import InputError
from support.corpora import DOCUMENTS, provided, saved, tokens_of, trained_tokenizer

START = 256
TEXT = "".join(DOCUMENTS)
LINES = "".join(json.dumps({"id": n, "text": each}, ensure_ascii=False) + "\n" for n, each in enumerate(DOCUMENTS))


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), content := io.BytesIO(), row_group_size=70)
    return content.getvalue()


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
    "bzip2": lambda text: bz2.compress(text.encode(), compresslevel=1),
    "xz": lambda text: lzma.compress(text.encode()),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_however_a_file_is_saved_it_gives_the_same_tokens(saving, tmp_path):
    assert tokens_of(saved(tmp_path, SAVINGS[saving](TEXT), "été [1].TXT")) == [START, *TEXT.encode()]
    expected = [token for each in DOCUMENTS for token in (START, *each.encode())]
    assert tokens_of(saved(tmp_path, SAVINGS[saving](LINES), "my data.JSONL.GZ")) == expected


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
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_records_in_any_form_give_the_same_tokens(name, content, settings, tmp_path):
    assert tokens_of(saved(tmp_path, content, name), **settings) == tokens_of(saved(tmp_path, LINES, "clean.jsonl"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", TEXT.encode() + b"caf\xe9\n", "a.txt, line 1198: not valid utf-8 (invalid continuation byte). Name"),
        ("b.txt", TEXT.encode("utf-16-le"), "b.txt, line 1: not utf-8 text, but binary or another encoding"),
        ("c.txt.gz", gzip.compress(TEXT.encode())[:-20], "the gzip archive is truncated or damaged"),
        ("d.txt.zst", zstd(TEXT.encode())[:-20], "the zstd archive is truncated or damaged"),
        ("e.jsonl", LINES + '{"id": 1, "body": "x"}', "line 301: there is no field text. Those present: id, body."),
        ("f.jsonl", '{"text": "a"}\n\n{"text": "b', "f.jsonl, line 3: invalid JSON (Unterminated string"),
        ("g.json", json.dumps([{"text": "a"}], indent=2), "JSON Lines has one whole object on each line"),
        ("h.json", '[{"text": "a"}]', "line 1: data.field=text needs an object, but this is an array"),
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


def test_bad_files_are_named_together_and_so_are_empty_globs(tmp_path):
    for name in "ab":
        saved(tmp_path, b"caf\xe9\n", f"{name}.txt")
    with pytest.raises(InputError, match=r"a.txt, line 1.*\n.*b.txt, line 1"):
        provided(tmp_path)
    with pytest.raises(InputError, match=r"\*.md matches no file.\n.*absent matches no file"):
        provided(tmp_path, tmp_path / "*.md", tmp_path / "absent")


def test_an_endless_line_and_a_bomb_are_refused_at_their_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_RECORD_CHARACTERS", 10_000)
    monkeypatch.setattr(text, "UNCHECKED_BYTES", 10_000)
    with pytest.raises(InputError, match="line 2: the record has over 10,000 characters"):
        provided(saved(tmp_path, '{"text": "a"}\n{"text": "' + "a" * 20_000, "long.jsonl"))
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
    counts = provided(tmp_path)[1][0].counts
    assert (counts.files, counts.documents, counts.empty_documents) == (4, 3, 4)


@given(st.lists(st.text("ab \n.", max_size=30), max_size=8))
def test_a_document_is_cut_alike_however_it_arrives_and_loses_nothing(blocks):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(formats, "PIECE_CHARACTERS", 3)
        patch.setattr(formats, "MAX_PIECE_CHARACTERS", 7)
        pieces = list(formats.of_document(formats._with_tidy_ends(blocks)))
        assert pieces == list(formats.of_document(formats._with_tidy_ends(["".join(blocks)])))
    assert "".join(piece.text for piece in pieces).strip() == "".join(blocks).strip()
    assert [piece.starts_document for piece in pieces] == [True] + [False] * (len(pieces) - 1)


@pytest.mark.parametrize("prefix", ["", " "])
def test_a_long_file_gets_the_tokens_that_the_library_gives_it_whole(prefix, tmp_path):
    library = trained_tokenizer(tmp_path / "tokenizer.json")
    library.normalizer = tokenizers.normalizers.Prepend(prefix) if prefix else None
    expected = library.encode(TEXT).ids
    library.enable_truncation(10)
    library.save(str(tmp_path / "tokenizer.json"))
    assert len(TEXT) > 2 * formats.MAX_PIECE_CHARACTERS
    assert tokens_of(saved(tmp_path, TEXT), tokenizer=str(tmp_path / "tokenizer.json")) == [0, *expected]


def test_text_that_spells_a_special_token_stays_text_and_a_start_must_be_known(tmp_path):
    path, text = tmp_path / "mine.json", saved(tmp_path, "a <|endoftext|> b <doc>")
    trained_tokenizer(path)
    assert tokens_of(text, tokenizer=str(path)).count(0) == 1
    trained_tokenizer(path, specials=["<pad>", "<doc>"])
    with pytest.raises(InputError, match=r"Name one with data\.document_token"):
        provided(text, tokenizer=str(path))
    assert tokens_of(text, tokenizer=str(path), document_token="<doc>")[0] == 1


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
