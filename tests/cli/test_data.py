"""`diloco data prepare` on files that trainers are known to misread."""

import csv
import io
import json
import shlex
import zipfile
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import tokenizers

from diloco_cli.data.shards import TokenShards
from support.command import in_process
from support.corpora import provided, saved

TEXTS = [f'Entry {number}: tide at {number % 12}, "calm",\nthen a soufflé.' for number in range(40)]
LINES = "".join(json.dumps({"id": number, "text": text}) + "\n" for number, text in enumerate(TEXTS))
IDS = np.array([token for text in TEXTS for token in (256, *text.encode())], "<u2")


def as_csv():
    csv.writer(content := io.StringIO()).writerows([("id", "text"), *enumerate(TEXTS)])
    return content.getvalue()


def as_arrow():
    table = pyarrow.table({"text": TEXTS})
    with pyarrow.ipc.new_stream(content := io.BytesIO(), table.schema) as stream:
        stream.write_table(table)
    return content.getvalue()


def as_zip(name):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(name, LINES)
    return content.getvalue()


def as_npy(array):
    np.save(content := io.BytesIO(), array)
    return content.getvalue()


@pytest.fixture
def prepare(tmp_path):
    def run(name, content, *overrides, data="text"):
        saved(tmp_path, content, name)
        paths = f"data.paths={name.partition('/')[0]}"
        return in_process("data", "prepare", f"data={data}", paths, *overrides, cwd=tmp_path)

    return run


def understood(result):
    assert result.returncode == 0, result.stderr
    (source,) = (whole := json.loads(result.stdout))["sources"]
    assert (whole["documents"], whole["tokens"]) == (source["documents"], source["tokens"])
    return source | {"ids": TokenShards(source["folder"]).read(0, source["tokens"]).tolist()}


@pytest.mark.parametrize(
    ("name", "content", "override"),
    [
        ("clean.jsonl", LINES, "seed=0"),
        ("train.jsonl.00", LINES, "seed=0"),
        ("wiki_00", LINES, "data.format=jsonl"),
        ("notes.csv", as_csv(), "seed=0"),
        ("array.json", json.dumps([{"text": each} for each in TEXTS], indent=2), "seed=0"),
        ("notes.arrow", as_arrow(), "seed=0"),
        ("stories.txt", "<|endoftext|>".join(TEXTS), "data.separator=<|endoftext|>"),
        ("lines.txt", "\n<|endoftext|>\n".join([*TEXTS, ""]), "data.separator=<|endoftext|>"),
        ("paragraphs.txt", "\r\n\r\n".join(TEXTS), r"data.separator=\n\n"),
        ("surrogate.jsonl", LINES + '{"text": "\\ud83d"}', "data.skip_bad_records=true"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 16 else "",
)
def test_each_gives_the_documents_of_a_clean_file(name, content, override, prepare):
    source = understood(prepare(name, content, override, "--json"))
    assert (source["documents"], source["ids"], source["excerpt"]) == (40, IDS.tolist(), TEXTS[0])
    assert source["bad_records"] == len(source["warnings"]) == name.startswith("surrogate")


@pytest.mark.parametrize(
    ("name", "content", "setting"),
    [
        ("wiki_00", LINES, "data.format=jsonl"),
        ("export.txt", as_csv(), "data.format=csv"),
        ("dump.txt", "id\tbody\n1\tHigh tide.\n2\tLow tide.\n", "data.format=csv"),
        ("stories.txt", "<|endoftext|>".join(TEXTS), "data.separator=<|endoftext|>"),
    ],
    ids=["json", "table", "table with other names", "stories"],
)
def test_a_file_that_is_not_plain_text_is_refused_unless_it_is_a_small_share(name, content, setting, prepare, tmp_path):
    refused = prepare(f"set/{name}", content, "--out=out")
    assert (refused.returncode, setting in refused.stderr) == (2, True)
    assert prepare(f"set/{name}", content, "data.format=text", "--out=out").returncode == 0
    among_prose = prepare("set/book.txt", "Tide. " * 20 * len(content))
    assert setting in among_prose.stdout.partition("Warning: ")[2]


@pytest.mark.parametrize(
    "text", ["Yes, sir\nNo, sir\nWell, sir\n", "package a;\nimport b;\nimport c;\n", "a,b\nc\nd\n"]
)
def test_prose_and_code_are_not_taken_for_a_table(text, prepare):
    assert understood(prepare("a.txt", text, "--json"))["warnings"] == []


@pytest.mark.parametrize("is_from_earlier_version", [False, True])
def test_cached_tokens_that_a_stored_run_may_use_are_refused_for_a_new_one(is_from_earlier_version, tmp_path):
    path = saved(tmp_path, LINES, "wiki_00")
    (folder,) = provided(path, fingerprint="of a stored run").data.prepared
    if is_from_earlier_version:
        manifest = json.loads(Path(folder, "manifest.json").read_text())
        del manifest["counts"]["misreading"], manifest["counts"]["misread_characters"]
        manifest["counts"]["warnings"] = ["wiki_00 is read as one plain document, but it looks like JSON."]
        Path(folder, "manifest.json").write_text(json.dumps(manifest))
    for command in ("data", "prepare"), ("train", "platform=manual"):
        result = in_process(*command, "data=text", f"data.paths={path}", "data.auto_prepare_mb=0", cwd=tmp_path)
        assert (result.returncode, "it looks like JSON" in result.stderr) == (2, True)
    assert provided(path, fingerprint="of a stored run").data.prepared == (folder,)


@pytest.mark.parametrize(
    ("name", "content", "override", "message"),
    [
        ("notes.zip", as_zip("a.jsonl"), "seed=0", "notes.zip is a zip archive. Unpack it"),
        ("notes.xlsx", as_zip("[Content_Types].xml"), "seed=0", "an office document. Save it as CSV"),
        ("train.bin", IDS.tobytes(), "seed=0", "holds token ids. Use data=tokens"),
        ("pointer.txt", "version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "seed=0", "Git LFS"),
        ("nul.txt", "High\ntide\0 now.\n", "seed=0", "nul.txt, line 2: it has a NUL byte"),
        ("bad.jsonl", LINES + '{"text": "\\ud83d"}', "seed=0", "data.skip_bad_records=true"),
        ("in/README.md", "Hello", "seed=0", "is left out for matching data.exclude"),
        ("a.txt", "Hello", "data.field=body", "data.field=body has no effect"),
        ("a.txt", "Hello", "data.separator=---", "has no effect: it is in none of the files"),
        ("a.txt", "Hello", "data.parse_special_tokens=true", "has no effect with data.tokenizer=bytes"),
        ("a.jsonl", LINES, "data.separator=---", "it applies to text files"),
        ("a.jsonl", LINES, "data.csv_quotes=false", "data.csv_quotes=false has no effect"),
        ("a.arrow", as_arrow(), "data.encoding=cp1252", "data.encoding=cp1252 has no effect"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 16 else "",
)
def test_what_cannot_be_read_or_has_no_effect_is_named(name, content, override, message, prepare):
    result = prepare(name, content, override)
    assert result.returncode == 2
    assert message in result.stderr


def test_a_folder_is_read_without_its_readme_and_shows_what_was_understood(prepare, tmp_path):
    saved(tmp_path, "# About", "set/Readme.md")
    assert prepare("set/data.jsonl", LINES).stdout.splitlines()[1:5] == [
        "  Files: 1 jsonl (data.jsonl).",
        "  Left out for matching data.exclude: Readme.md.",
        f"  Text: {len(IDS) / 1000:.1f}k tokens. Documents: 40.",
        f"  It begins: {TEXTS[0]!r}",
    ]
    assert understood(prepare("README.md", "Named outright", "--json"))["documents"] == 1


def tokenizer_file(folder, model):
    library = tokenizers.Tokenizer(model)
    library.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    library.add_special_tokens(["</s>"])
    library.save(str(folder / "tokenizer.json"))
    return f"data.tokenizer={folder}/tokenizer.json"


def test_a_special_token_that_is_also_an_ordinary_piece_stays_text(prepare, tmp_path):
    pieces = [("</s>", 0), ("<unk>", 0), *((each, -5) for each in "a</s>")]
    tokenizer = tokenizer_file(tmp_path, tokenizers.models.Unigram(pieces, unk_id=1))
    source = understood(prepare("a.txt", "a</s>", tokenizer, "--json"))
    assert source["ids"] == [0, 2, 3, 4, 5, 6]
    as_first_released = understood(prepare("a.txt", "a</s>", tokenizer, "data.reader_version=1", "--json"))
    assert as_first_released["ids"] == [0, 2, 0]


def test_characters_that_a_tokenizer_lacks_are_refused_or_counted_if_they_are_few(prepare, tmp_path):
    refused = prepare("a.txt", "a ёж", tokenizer_file(tmp_path, tokenizers.models.Unigram([("a", -1)])))
    assert (refused.returncode, "has no token for 'ё' (U+0451)" in refused.stderr) == (2, True)
    dropping = tokenizer_file(tmp_path, tokenizers.models.BPE({"a": 0}, []))
    assert "drops 3 of the 7 characters" in prepare("a.txt", "a ёж ж", dropping).stderr
    assert "The tokenizer dropped 3 characters" in prepare("a.txt", "a " * 200 + "ёж ж", dropping).stdout
    with_unknown = tokenizer_file(tmp_path, tokenizers.models.Unigram([("<unk>", 0), ("a", -1)], unk_id=0))
    assert "unknown text as 1 of the 3 tokens" in prepare("a.txt", "a ё", with_unknown).stderr
    assert understood(prepare("a.txt", "a " * 200 + "ё", with_unknown, "--json"))["unknown_tokens"] == 1


@pytest.mark.parametrize(
    ("name", "content", "dtype"),
    [
        ("train.bin", IDS.tobytes(), "auto"),
        ("wide.bin", IDS.astype("<u4").tobytes(), "uint32"),
        ("ids/rows.npy", as_npy(IDS.astype(np.int64).reshape(2, -1)), "auto"),
        ("llmc.bin", np.array([20240520, 1, len(IDS), *[0] * 253], "<i4").tobytes() + IDS.tobytes(), "auto"),
    ],
    ids=["nanoGPT", "32 bits", "npy", "llm.c"],
)
def test_files_of_token_ids_are_read(name, content, dtype, prepare):
    source = understood(prepare(name, content, "data.tokenizer=bytes", f"data.dtype={dtype}", "--json", data="tokens"))
    assert (source["documents"], source["ids"], source["excerpt"]) == (40, IDS.tolist(), TEXTS[0])


@pytest.mark.parametrize(
    ("content", "tokenizer", "message"),
    [
        (IDS.tobytes(), "null", "Name it with data.tokenizer"),
        (np.append(IDS, np.uint16(257)).tobytes(), "bytes", f"token {len(IDS) + 1:,}: the id 257 is not among the 257"),
        (IDS.astype("<u4").tobytes(), "bytes", "its ids are wider. Set data.dtype"),
        (IDS.tobytes()[:-1], "bytes", "is truncated"),
        (as_npy(IDS)[:-2], "bytes", "is truncated"),
        (as_npy(np.array([1, -100])), "bytes", "the id -100"),
        (as_npy(np.ones(3)), "bytes", "holds float64 values"),
        (LINES, "bytes", "holds text, not token ids"),
    ],
    ids=range(8),
)
def test_token_ids_are_checked(content, tokenizer, message, prepare):
    result = prepare("train.bin", content, f"data.tokenizer={tokenizer}", data="tokens")
    assert result.returncode == 2
    assert message in result.stderr


def test_held_out_files_are_prepared_apart_and_never_trained_on(prepare, tmp_path):
    saved(tmp_path, "Held out.", "set/test.txt")
    result = prepare("set/train.jsonl", LINES, "data.eval_paths=set/test.txt", "--out", "out")
    assert "Left out for being in data.eval_paths: test.txt." in result.stdout
    again = in_process("data", "prepare", *shlex.split(result.stdout.partition("diloco train")[2]), "--json")
    assert understood(again)["ids"] == IDS.tolist()
    assert [each["excerpt"] for each in json.loads(again.stdout)["eval_sources"]] == ["Held out.\n"]


def test_the_command_that_it_suggests_has_no_quotes_within_quotes_for_a_usual_folder(prepare, tmp_path):
    result = prepare("a.jsonl", LINES, "--out", "tokens")
    assert result.stdout.endswith(f"diloco train data=tokens 'data.paths=[{tmp_path}/tokens]'\n")
