"""The two ends, over a real socket on loopback."""

import queue

import pytest

from diloco_cli.errors import DilocoError
from diloco_cli.sync import messages as m
from diloco_cli.sync.effects import Closed
from diloco_cli.transport.client import Arrived, Link, Opened
from diloco_cli.transport.server import Server
from diloco_cli.transport.wire import Sizes

SIZES = Sizes(fragments=2, encoded=34, exact=6 * 2**20)  # a copy is above gRPC's limit for one message
COPY = m.Copy(1, m.Stamp(m.INITIAL, 0), memoryview(bytes(range(256)) * (SIZES.exact // 256)))
PATIENCE = 60


@pytest.fixture
def syncer():
    delivered = queue.Queue()
    server = Server("secret", SIZES, PATIENCE, delivered.put)

    def next_event():
        while getattr(event := delivered.get(timeout=PATIENCE), "message", None) == m.Heartbeat():
            pass
        return event

    yield server, next_event
    server.close(0)


def events_of(link):
    while events := link.poll(PATIENCE):
        yield from events


def test_large_messages_cross_both_ways_and_are_counted(syncer):
    server, next_event = syncer
    with Link(lambda: server.address, "secret", SIZES, PATIENCE) as link:
        events = events_of(link)
        opened = next(events)
        opened.outbox.send(m.Hello("island-0", 1, 0, 0, 4, 1, (), {}))
        opened.outbox.send(COPY)
        connection = next_event().connection
        assert next_event().message == COPY
        server.send(connection, COPY)
        assert next(events) == Arrived(opened.connection, COPY)
        ((island, up, down),) = server.new_traffic()
        assert island == "island-0"
        assert SIZES.exact < down < up < SIZES.exact + 200
    assert next_event() == Closed(connection, "connection closed")


def test_a_wrong_token_is_refused(syncer):
    server, _ = syncer
    with Link(lambda: server.address, "guess", SIZES, PATIENCE) as link, pytest.raises(DilocoError, match="token"):
        next(events_of(link))


def test_a_malformed_message_drops_the_connection_and_the_link_makes_another(syncer):
    server, next_event = syncer
    with Link(lambda: server.address, "secret", SIZES, PATIENCE) as link:
        opened = (event for event in events_of(link) if isinstance(event, Opened))
        first = next(opened)
        first.outbox.send(m.Drain())
        assert "malformed" in next_event().reason
        assert next(opened).connection > first.connection
