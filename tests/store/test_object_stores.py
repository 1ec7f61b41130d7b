"""Refusals and outages, played by a file system in memory."""

import gzip
import io
import uuid
from unittest import mock

import fsspec
import numpy as np
import pyarrow.parquet
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from diloco_cli.data.order import BatchReader
from diloco_cli.errors import InputError, OutageError
from diloco_cli.store.buckets.bucket_check import check_holds_a_run
from diloco_cli.store.files import polling
from diloco_cli.store.history.events import EventReader, EventWriter
from diloco_cli.store.paths import location_of
from support.corpora import DOCUMENTS, corpus_of, order_of, tokens_of
from support.specs import make_spec

TEXT = "".join(DOCUMENTS).encode()


@pytest.fixture
def folder():
    return location_of(f"memory:///{uuid.uuid4().hex}")


class RefusedHalfway(io.BytesIO):
    """Its key is revoked once the reader has seen what kind of file it is."""

    reads = 0

    def readinto(self, buffer):
        self.reads += 1
        if self.reads > 1:
            raise PermissionError("The key has expired")
        return super().readinto(buffer)


def as_parquet(words):
    pyarrow.parquet.write_table(pyarrow.table({"text": [words]}), content := io.BytesIO())
    return content.getvalue()


@pytest.mark.parametrize("packed", [lambda words: gzip.compress(words.encode()), as_parquet], ids=["gzip", "parquet"])
def test_a_refusal_in_the_middle_of_a_file_is_no_damage(folder, monkeypatch, packed):
    (file := folder / "corpus").write(content := packed(np.random.default_rng(0).bytes(2**19).hex()))
    monkeypatch.setattr(MemoryFileSystem, "open", lambda *_, **_options: RefusedHalfway(content))
    with pytest.raises(InputError, match=r"corpus cannot be read: access is refused \(The key has expired\)"):
        tokens_of(file)


def test_training_waits_out_an_outage_of_its_data_up_to_a_deadline(folder, monkeypatch):
    (folder / "text.txt").write(TEXT)
    data = order_of(corpus_of(folder / "text.txt", cache=str(folder / "tokens")))
    expected, read = BatchReader(data).batch([0]), MemoryFileSystem.cat_file
    failures = [ConnectionError("Connection refused")] * 4

    def cat_file(*arguments, **settings):
        if failures:
            raise failures.pop()
        return read(*arguments, **settings)

    monkeypatch.setattr(MemoryFileSystem, "cat_file", cat_file)
    monkeypatch.setattr(polling, "_RETRY_SECONDS", 0)
    with pytest.raises(OutageError, match="the store is not available"):
        BatchReader(data, outage_seconds=0).batch([0])
    np.testing.assert_array_equal(BatchReader(data, outage_seconds=60).batch([0]), expected)
    assert failures == []


def test_only_a_store_that_honours_conditions_may_hold_a_run(folder, monkeypatch):
    check_holds_a_run(folder)
    write = MemoryFileSystem.pipe_file
    monkeypatch.setattr(MemoryFileSystem, "pipe_file", lambda store, path, content, **_: write(store, path, content))
    with pytest.raises(InputError, match="ignores conditional writes"):
        check_holds_a_run(folder)
    assert fsspec.filesystem("memory").find(folder.path) == []


@pytest.mark.parametrize("key", ["run.dir", "platform.compile_cache", "data.cache"])
def test_pods_are_not_sent_to_s3(key):
    with pytest.raises(InputError, match=f"{key}=s3://bucket/folder needs AWS credentials"):
        make_spec("platform=gke", "platform.image=image", "run.dir=gs://bucket/run", f"{key}=s3://bucket/folder")


def test_events_outlast_a_store_that_denies_having_them(folder):
    with EventWriter(folder, "island-0") as writer:
        writer.record("first")
        writer.flush()
        writer.record("second")
        with mock.patch.object(MemoryFileSystem, "cat_file", side_effect=FileNotFoundError):
            writer.flush()
    assert [event["event"] for event in EventReader(folder).read_new()] == ["first", "second"]
