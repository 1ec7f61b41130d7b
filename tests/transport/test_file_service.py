import contextlib
import dataclasses

import pytest

from diloco_cli.errors import DilocoError, OutageError, StorageError, TokensLost
from diloco_cli.store.history.events import EventReader, EventWriter
from diloco_cli.store.paths import location_of
from diloco_cli.transport.file_service import FileService, RemoteLocation
from diloco_cli.transport.framing import CHUNK_BYTES
from diloco_cli.transport.security import Security
from diloco_cli.transport.server import Server
from diloco_cli.transport.sizes import Sizes
from support.specs import make_spec


def rows(group):
    if group == 1:
        raise TokensLost("00000.tokens has changed")
    if group == 2:
        raise OutageError("s3://tokens", "it throttles", "read")
    return b"rows"


@pytest.fixture
def root(tmp_path, request):
    file_service, security = FileService(location_of(tmp_path), rows), Security("secret")
    with contextlib.ExitStack() as stack:
        server = Server(make_spec().network, security, lambda *_: Sizes(1, 1, 1, 1), 400, print, file_service)
        stack.callback(server.close, 0)
        yield RemoteLocation.root(server.address, Security(getattr(request, "param", "secret")))


def test_an_island_reads_large_files_and_its_events_arrive_in_order(root, tmp_path):
    (location_of(tmp_path) / "init/embedding.npy").write(content := bytes(range(256)) * (CHUNK_BYTES // 128))
    assert (root / "init/embedding.npy").read() == content
    assert (root / "summary.json").read() is None
    with EventWriter(root / "events", "island-3") as writer:
        for step in range(9000):
            writer.record("step", step=step)
    assert [event["step"] for event in EventReader(tmp_path / "events").read_new()] == list(range(9000))
    assert len(list(tmp_path.glob("events/*"))) > 1


def test_rows_that_are_lost_are_told_from_those_that_are_worth_waiting_for(root):
    assert root.rows(0) == b"rows"
    with pytest.raises(TokensLost, match=r"00000\.tokens has changed"):
        root.rows(1)
    with pytest.raises(OutageError, match="it throttles"):
        root.rows(2)


@pytest.mark.parametrize(
    "name", ["secrets/key.pem", "init/../secrets/token", "/etc/hostname", "tokenizer/../stop.json"]
)
def test_it_reads_and_writes_nothing_else(name, root):
    with pytest.raises(StorageError, match="does not allow"):
        dataclasses.replace(root, path=name).read()
    for file in (name, "spec.yaml", "events/syncer.000009.jsonl"):
        with pytest.raises(StorageError, match="does not allow"):
            dataclasses.replace(root, path=file).create(b"x")


@pytest.mark.parametrize("root", ["a guess"], indirect=True)
def test_it_serves_nobody_without_the_runs_token(root, tmp_path):
    (tmp_path / "spec.yaml").write_text("private")
    with pytest.raises(DilocoError, match="token"):
        (root / "spec.yaml").read()
