"""One end of a connection, with no socket behind it."""

import math
import time
from concurrent.futures import ThreadPoolExecutor, wait

from diloco_cli.protocol import messages as m
from diloco_cli.transport.connection import Connection
from diloco_cli.transport.framing import Decoder
from diloco_cli.transport.sizes import Sizes
from diloco_cli.transport.striping import RateMeter

SIZES = Sizes(fragments=4, contribution=34, update=34, exact=2**20)
REVISION = m.Revision(m.Version(1, 7), 123)
CONTRIBUTION = m.Contribution(8, 3, False, REVISION, 3, 1536, 0.75, 0.01, memoryview(bytes(range(34))))
COPY = m.Copy(3, REVISION, None, memoryview(bytes(SIZES.exact)))


def connection(heartbeat_seconds=math.inf):
    return Connection(m.ToIsland, SIZES, heartbeat_seconds, RateMeter(), print)


def decode(*chunks):
    decoder = Decoder(m.ToSyncer, SIZES)
    return [message for chunk in chunks for message in decoder.feed(chunk)]


def test_it_sends_what_is_queued_before_it_closes():
    (end := connection()).send(m.Paused())
    end.send(CONTRIBUTION)
    end.close()
    end.send(m.Goodbye())
    assert end.unsent == 1
    assert decode(*end.control_output(with_heartbeats=False)) == [m.Paused(), CONTRIBUTION]
    assert end.unsent == 0


def test_one_that_nobody_drains_closes_at_its_bound():
    end = connection()
    for _ in range(SIZES.backlog // SIZES.weight(COPY)):
        end.send(COPY)
    assert not end.failure
    end.send(COPY)
    assert end.failure == "it fell too far behind"
    assert list(end.control_output(with_heartbeats=False)) == []


def test_it_gives_up_on_data_streams_that_carry_nothing(monkeypatch):
    (end := connection(heartbeat_seconds=20)).send(COPY)
    later = time.monotonic() + 61
    monkeypatch.setattr(time, "monotonic", lambda: later)
    end.send(m.Paused())
    assert end.failure == "its data streams carried nothing for 60 s"


def test_an_idle_one_sends_heartbeats():
    assert decode(next(connection(heartbeat_seconds=0.001).control_output(with_heartbeats=True))) == [m.Heartbeat()]


def test_a_message_with_more_to_come_waits_for_the_next_or_for_a_flush():
    output = (end := connection()).control_output(with_heartbeats=False)
    with ThreadPoolExecutor(1) as reader:
        for release, followers in (lambda: end.send(m.Goodbye()), [m.Goodbye()]), (end.flush, []):
            end.send(m.Paused(), more=True)
            written = reader.submit(next, output)
            assert not wait([written], timeout=0.05).done
            release()
            assert decode(written.result()) == [m.Paused(), *followers]
