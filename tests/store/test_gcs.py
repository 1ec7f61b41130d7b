"""What is said when a bucket on gs:// cannot be used. The client libraries are real, and the bucket is a mock."""

import gzip
import time

import fsspec
import numpy as np
import pytest

from diloco_cli.data.shards import TokenShards
from diloco_cli.errors import DilocoError
from diloco_cli.store.buckets.bucket_check import check_holds_a_run
from diloco_cli.store.checkpointing.checkpoints import Checkpoints
from diloco_cli.store.paths import location_of
from diloco_cli.transport.framing import CHUNK_BYTES
from support.bucket import Store
from support.command import in_process
from support.corpora import DOCUMENTS, provided
from support.s3 import needs_isolation

pytestmark = pytest.mark.cluster
TEXT = "gs://bucket/text.gz"


@pytest.fixture(scope="module")
def store():
    needs_isolation()
    with Store() as store, pytest.MonkeyPatch.context() as patch:
        for name, value in store.environment.items():
            patch.setenv(name, value)
        for protocol in ("gs", "gcs"):  # fsspec has read its variables already
            patch.setitem(fsspec.config.conf, protocol, {"token": "anon"})
        yield store
        store.shutdown()
        fsspec.get_filesystem_class("gs").clear_instance_cache()


def test_the_check_of_conditional_writes_passes_and_leaves_nothing(store):
    check_holds_a_run(location_of("gs://bucket/checked"))
    assert len([name for name, _ in store.writes if name.startswith("checked/")]) == 1
    assert [name for name in store.objects if name.startswith("checked/")] == store.refused == []


def test_a_read_that_begins_at_the_end_finds_nothing(store, caplog):
    """A file that is a whole number of chunks long ends with such a read, when an island fetches it."""
    file = location_of("gs://bucket/whole")
    file.write(bytes(CHUNK_BYTES))
    assert [file.read(CHUNK_BYTES, 2 * CHUNK_BYTES), file.read(CHUNK_BYTES), file.read(CHUNK_BYTES - 1)] == [
        b"",
        b"",
        b"\0",
    ]
    assert [record for record in caplog.records if record.exc_info] == []


def test_a_request_that_gets_no_answer_is_sent_again_while_a_leader_lease_lasts(store, monkeypatch):
    file = location_of("gs://bucket/lease")
    file.write(b"first")
    verdicts = iter([True, False])
    monkeypatch.setattr(store, "ignores", lambda _: next(verdicts))
    began = time.monotonic()
    file.write(b"second")
    assert 2 < time.monotonic() - began < 5
    assert store.objects["lease"][1] == b"second"


@pytest.mark.parametrize("key", ["run.dir", "init.source", "data.cache"])
def test_a_missing_bucket_is_named(store, tmp_path, key):
    result = in_process("train", "platform=manual", f"{key}=gs://absent/folder", cwd=tmp_path)
    assert (result.returncode, "the bucket gs://absent does not exist" in result.stderr) == (2, True), result.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("forbidden", ["/", "alt=media", "prefix=", ".tokens", ".crc", "_METADATA", "%2Fd%2F"])
def test_what_may_not_be_read_is_not_called_changed_or_damaged(store, monkeypatch, forbidden):
    checkpoints = Checkpoints("gs://bucket/checkpoints")
    if not checkpoints.has("1-1", "syncer-0"):
        location_of(TEXT).write(gzip.compress("".join(DOCUMENTS).encode()))
        checkpoints.save("1-1", "syncer-0", {"values": np.arange(3)})

    def read_tokens():
        (folder,) = provided(TEXT, cache="gs://bucket/tokens").data.prepared
        TokenShards(folder).read(0, 10)

    read_tokens()
    monkeypatch.setattr(store, "forbids", lambda request: forbidden in request.path)
    failures = []
    for read in read_tokens, lambda: checkpoints.load("1-1", "syncer-0"):
        try:
            read()
        except DilocoError as error:
            failures.append(str(error))
    assert failures
    assert [each for each in failures if "access is refused" not in each] == []
