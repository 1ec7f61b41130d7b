import hashlib
import json
import os
import shlex

import pytest

from diloco_cli.data.preparation import tokenizing
from diloco_cli.data.preparation.preparing import Preparation
from diloco_cli.data.shards import PAGE_TOKENS, TokenShards
from diloco_cli.data.sources import sources
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError
from support.command import diloco
from support.corpora import DOCUMENTS, provided, saved, text_data, tokens_of

LINES = "".join(json.dumps({"text": each}) + "\n" for each in [*DOCUMENTS, ""])


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizing, "_BATCH_CHARACTERS", 3000)
    saved(tmp_path, LINES, "in/a.jsonl")
    saved(tmp_path, "".join(DOCUMENTS), "in/b.txt")
    return tmp_path / "in"


def prepare(corpus, folder, report=lambda _: None):
    data, tokenizer = text_data(corpus), Tokenizer.load("bytes")
    (source,) = sources(data)
    part_tokenizer = tokenizing.PartTokenizer(data, tokenizer, 16, str(folder), shard_tokens=2 * PAGE_TOKENS)
    return Preparation(source, part_tokenizer, report=report).finish()


def test_any_run_of_tokens_can_be_read_across_pages_and_shards(corpus, tmp_path):
    manifest, expected = prepare(corpus, tmp_path / "out"), tokens_of(corpus)
    assert len(manifest.shards) > 10
    for start, count in [(0, 1), (PAGE_TOKENS - 1, 2), (2 * PAGE_TOKENS - 5, 5 * PAGE_TOKENS), (len(expected) - 3, 3)]:
        assert TokenShards(str(tmp_path / "out")).read(start, count).tolist() == expected[start : start + count]


@pytest.mark.parametrize("after", [10_000, 50_000, 90_000])
def test_an_interrupted_preparation_goes_on_from_its_last_shard_to_the_same_end(after, corpus, tmp_path):
    def interrupt(now):
        if now.tokens > after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare(corpus, tmp_path / "out", interrupt)
    with pytest.raises(InputError, match="holds no prepared data"):
        TokenShards(str(tmp_path / "out"))
    seen = []
    assert prepare(corpus, tmp_path / "out", seen.append) == prepare(corpus, tmp_path / "whole")
    assert seen[0].tokens > after - 2 * PAGE_TOKENS


def test_a_folder_with_other_things_in_it_is_never_written_to(corpus, tmp_path):
    prepare(corpus, tmp_path / "out")
    with pytest.raises(InputError, match="holds other prepared data"):
        prepare(corpus / "b.txt", tmp_path / "out")
    with pytest.raises(InputError, match="is not empty"):
        prepare(corpus, corpus)


def test_the_cache_is_used_until_a_file_changes(corpus):
    (first,) = provided(corpus)[0].prepared
    assert provided(corpus, auto_prepare_mb=0)[0].prepared == (first,)
    os.utime(corpus / "b.txt", ns=(0, 0))
    with pytest.raises(InputError, match="Run `diloco data prepare`"):
        provided(corpus, auto_prepare_mb=0.01)


def test_what_the_first_release_cached_is_found_again(corpus):
    """Its recipe, spelled out."""
    parts = [
        (str(path), path.stat().st_size, f"{path.stat().st_mtime_ns} auto text utf-8")
        for path in sorted(corpus.iterdir())
    ]
    recipe = hashlib.sha256(repr((1, Tokenizer.load("bytes").fingerprint, parts)).encode()).hexdigest()[:16]
    assert provided(corpus).data.prepared[0].endswith(recipe)


def test_a_shard_that_changes_is_noticed_when_it_is_read(corpus, tmp_path):
    prepare(corpus, tmp_path / "out")
    shards, path = TokenShards(str(tmp_path / "out")), tmp_path / "out/00000-1.tokens"
    shards.read(2 * PAGE_TOKENS, 5)
    path.write_bytes(b"\1\1" + path.read_bytes()[2:])
    with pytest.raises(InputError, match=r"00000-1\.tokens has changed since it was prepared"):
        shards.read(2 * PAGE_TOKENS, 5)
    path.unlink()
    with pytest.raises(InputError, match="it is missing"):
        shards.check_sizes()


def test_shards_may_be_links_as_in_a_hub_snapshot(corpus, tmp_path):
    prepare(corpus, tmp_path / "out")
    (linked := tmp_path / "linked").mkdir()
    for file in (tmp_path / "out").iterdir():
        (linked / file.name).symlink_to(file)
    TokenShards(str(linked)).check_sizes()
    (tmp_path / "out/00000-1.tokens").unlink()
    with pytest.raises(InputError, match=r"00000-1\.tokens has changed since it was prepared"):
        TokenShards(str(linked)).check_sizes()


def test_prepared_data_from_a_newer_format_is_refused(corpus, tmp_path):
    prepare(corpus, tmp_path / "out")
    path = tmp_path / "out/manifest.json"
    path.write_text(path.read_text().replace('"format": 3', '"format": 9'))
    with pytest.raises(InputError, match="tokens format 9"):
        TokenShards(str(tmp_path / "out"))


def test_the_command_counts_what_it_leaves_out_and_says_how_to_train(corpus, tmp_path):
    overrides = "data=text", "data.paths=[in/a.jsonl,in/b.txt]", "data.weights=[3,1]"
    result = diloco("data", "prepare", *overrides, "--out", "my, tokens", cwd=tmp_path)
    assert "Documents: 300. Left out because they are empty: 1." in result.stdout
    printed = shlex.split(result.stdout.partition("diloco train")[2])
    config = diloco("train", *printed, "--cfg", "job").stdout
    assert f"- {tmp_path}/my, tokens/1\n  weights:\n  - 3.0" in config


@pytest.mark.slow
def test_a_hugging_face_dataset_gives_the_tokens_of_its_files(corpus, tmp_path):
    pytest.importorskip("datasets")
    saved(tmp_path, LINES, "set/train.jsonl")
    assert diloco("data", "prepare", "data=hf", "data.paths=set", "-o", "out", cwd=tmp_path).returncode == 0
    shards = TokenShards(str(tmp_path / "out"))
    assert shards.read(0, shards.tokens).tolist() == tokens_of(corpus / "a.jsonl")
    refused = diloco("data", "prepare", "data=hf", "data.paths=set", "data.split=test", cwd=tmp_path)
    assert (refused.returncode, "train" in refused.stderr) == (2, True)


def test_an_attempt_at_other_data_is_begun_again_and_touches_no_other_folder(corpus, tmp_path):
    neighbour = prepare(corpus, tmp_path / "out1")
    with pytest.raises(ZeroDivisionError):
        prepare(corpus / "b.txt", tmp_path / "out[1]", lambda _: 1 / 0)
    assert prepare(corpus, tmp_path / "out[1]") == neighbour
    TokenShards(str(tmp_path / "out1")).check_sizes()
