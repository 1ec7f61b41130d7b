"""The two ends, over a real socket on loopback."""

import contextlib
import dataclasses
import functools
import math
import queue
import socket
import threading

import msgspec
import psutil
import pytest

from diloco_cli.errors import DilocoError, InputError
from diloco_cli.launch.chaos.tcp_proxy import FarEnd, TcpProxy
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.actions import Closed, LinkTimed
from diloco_cli.store.paths import location_of
from diloco_cli.transport import striping
from diloco_cli.transport.call import Dialling, Target
from diloco_cli.transport.channel import Caller
from diloco_cli.transport.client import Arrived, Dropped, Link, Opened
from diloco_cli.transport.security import Security, check_certificate, create_secrets, self_signed
from diloco_cli.transport.server import Server
from diloco_cli.transport.sizes import Sizes
from diloco_cli.transport.striping import Chunk
from support.command import eventually
from support.specs import make_spec

SIZES = Sizes(fragments=2, contribution=34, update=34, exact=6 * 2**20)  # a copy is above gRPC's limit for one message
COPY = m.Copy(1, m.Revision(m.INITIAL, 0), None, memoryview(bytes(range(256)) * (SIZES.exact // 256)))
PLAIN = Security("secret")
TIMEOUT = 60
NETWORK = make_spec("network.streams=3").network
HELLO = m.Hello("island-0", 1, 0, 4, 1, False, {}, ())


@contextlib.contextmanager
def serving(security=PLAIN, *overrides, sizes=SIZES, heartbeat_seconds=TIMEOUT):
    delivered = queue.Queue()
    server = Server(make_spec(*overrides).network, security, lambda *_: sizes, heartbeat_seconds, delivered.put)

    def next_event():
        while True:
            event = delivered.get(timeout=TIMEOUT)
            if not (isinstance(event, LinkTimed) or getattr(event, "message", None) == m.Heartbeat()):
                return event

    try:
        yield server, next_event
    finally:
        server.close(0)


def link_to(server, security=PLAIN):
    return Link(
        lambda: Target(0, server.address, server.address),
        Dialling(NETWORK, security, TIMEOUT),
        SIZES,
        Caller(island="island-0"),
    )


def events_of(link):
    while events := link.inbox.take(TIMEOUT):
        yield from events


def first_event(server, security):
    with link_to(server, security) as link:
        return next(events_of(link))


def test_large_messages_cross_both_ways_and_are_counted(monkeypatch):
    monkeypatch.setattr(striping, "_STALL_SECONDS", TIMEOUT)  # or a hiccup has chunks sent, and counted, twice
    with serving() as (server, next_event):
        with link_to(server) as link:
            events = events_of(link)
            opened = next(events)
            opened.connection.send(HELLO)
            opened.connection.send(COPY)
            connection = next_event().connection
            assert next_event().message == COPY
            server.send(connection, COPY)
            assert next(events) == Arrived(opened.number, COPY)
            ((island, up, down, *_),) = server.new_traffic()
            assert island == "island-0"
            assert all(SIZES.exact < each < SIZES.exact + 1000 for each in (up, down))
        assert next_event() == Closed(connection, "connection closed")


def test_control_messages_pass_a_payload_that_is_held_up(monkeypatch):
    release, place = threading.Event(), Chunk.encode
    monkeypatch.setattr(Chunk, "encode", lambda chunk: release.wait(TIMEOUT) and place(chunk))
    with serving() as (server, next_event), link_to(server) as link:
        connection = next(events_of(link)).connection
        connection.send(COPY)
        connection.send(m.Paused())
        assert next_event().message == m.Paused()
        release.set()
        assert next_event().message == COPY


@pytest.mark.parametrize("fault", ["stalls", "breaks"])
def test_a_payload_gets_past_a_data_stream_that(fault, monkeypatch):
    is_first, release, encode = iter([True]), threading.Event(), Chunk.encode

    def faulty(chunk):
        if next(is_first, False):
            assert fault == "stalls"
            release.wait()
        return encode(chunk)

    monkeypatch.setattr(Chunk, "encode", faulty)
    with serving() as (server, next_event), link_to(server) as link:
        next(events_of(link)).connection.send(COPY)
        try:
            assert next_event().message == COPY
        finally:
            release.set()


@contextlib.contextmanager
def slow_link(payload_bytes):
    """The socket buffers of its three data streams hold more than it carries in a heartbeat."""
    sizes, heartbeat_seconds = dataclasses.replace(SIZES, exact=payload_bytes), 4
    with (
        serving(sizes=sizes, heartbeat_seconds=heartbeat_seconds) as (server, next_event),
        contextlib.closing(TcpProxy([FarEnd(lambda: server.address)], mbps=1.6)) as proxy,
        Link(lambda: Target(0, *proxy.addresses * 2), Dialling(NETWORK, PLAIN, heartbeat_seconds), sizes) as link,
    ):
        opened = next(events := events_of(link))
        opened.connection.send(HELLO)
        ends = {"up": opened.connection.send, "down": functools.partial(server.send, next_event().connection)}
        yield server, proxy, ends, {"up": next_event, "down": lambda: next(events)}


@pytest.mark.slow
@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_slow_link_that_is_busy_is_not_taken_for_a_dead_one(direction):
    copy = msgspec.structs.replace(COPY, payload=COPY.payload[: 2**21])
    with slow_link(len(copy.payload)) as (_, proxy, send, receive):
        send[direction](copy)
        assert receive[direction]().message == copy
        assert proxy.carried[direction] < 1.01 * len(copy.payload)


@pytest.mark.slow
def test_a_silent_link_is_given_up_and_does_not_keep_the_server_from_closing():
    with slow_link(SIZES.exact) as (server, proxy, send, receive):
        proxy.mute(math.inf)
        send["down"](COPY)
        assert isinstance(receive["down"](), Dropped)
        (closing := threading.Thread(target=server.close, args=[1])).start()
        closing.join(TIMEOUT)
        assert not closing.is_alive()


def test_each_stream_is_a_tcp_connection_of_its_own():
    def connections(port):
        return [each for each in psutil.Process().net_connections() if each.raddr and each.raddr.port == port]

    with serving() as (server, _), link_to(server):
        assert eventually(lambda: len(connections(int(server.address.rpartition(":")[2]))) == 4, "four connections")


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="only Linux has the option")
def test_the_kernel_gives_up_no_stream_before_the_heartbeat_deadline():
    def timeouts_ms(port):
        for found in psutil.Process().net_connections():
            if found.raddr and port in (found.laddr.port, found.raddr.port):
                with socket.fromfd(found.fd, found.family, found.type) as copy:
                    yield copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT)

    with serving() as (server, _), link_to(server):
        port = int(server.address.rpartition(":")[2])
        eventually(lambda: len(list(timeouts_ms(port))) == 8, "both ends of four connections")
        assert set(timeouts_ms(port)) == {TIMEOUT * 1000}


def test_a_wrong_token_is_refused():
    with serving() as (server, _), pytest.raises(DilocoError, match="token"):
        first_event(server, Security("guess"))


def test_a_malformed_message_drops_the_connection_and_the_link_makes_another():
    with serving() as (server, next_event), link_to(server) as link:
        opened = (event for event in events_of(link) if isinstance(event, Opened))
        first = next(opened)
        first.connection.send(m.Drain())
        assert "malformed" in next_event().reason
        assert next(opened).number > first.number


def test_the_link_leaves_a_syncer_that_has_a_successor():
    with serving() as (old, _), serving() as (new, next_event):
        old.first_epoch, new.first_epoch = 1, 2
        targets = [Target(1, old.address, old.address)]
        with Link(lambda: targets[-1], Dialling(NETWORK, PLAIN, TIMEOUT), SIZES) as link:
            opened = (event for event in events_of(link) if isinstance(event, Opened))
            next(opened)
            targets.append(Target(2, new.address, new.address))
            next(opened).connection.send(m.Paused())
            assert next_event().message == m.Paused()


@pytest.mark.parametrize("its_epoch", [0, 2], ids=["before it leads", "once it leads"])
def test_a_successor_at_the_same_address_takes_only_those_who_know_of_it(its_epoch):
    with serving() as (server, next_event):
        server.first_epoch = its_epoch
        targets = [Target(1, server.address, server.address)]
        with Link(lambda: targets[-1], Dialling(NETWORK, PLAIN, TIMEOUT), SIZES) as link:
            seen = events_of(link)
            assert next(seen) == Dropped("a new syncer is taking over")
            server.first_epoch = 2
            targets.append(Target(2, server.address, server.address))
            next(event for event in seen if isinstance(event, Opened)).connection.send(m.Paused())
            assert next_event().message == m.Paused()


def test_a_port_is_never_shared():
    with serving() as (server, _), pytest.raises(DilocoError, match="cannot listen"):
        serving(PLAIN, f"network.port={server.address.rpartition(':')[2]}").__enter__()


def secrets_of_a_run_off_loopback(path):
    network = make_spec("network.host=0.0.0.0").network
    create_secrets(location_of(path), network)
    return both_ends(path, network)


def both_ends(path, network):
    authority = Security.of_island(location_of(path), network).authority
    return dataclasses.replace(Security.of_syncer(location_of(path), network), authority=authority)


def test_a_run_off_loopback_gets_a_certificate_and_islands_trust_no_other(tmp_path, monkeypatch):
    monkeypatch.setenv("DILOCO_TOKEN", "secret")
    ours, theirs = (secrets_of_a_run_off_loopback(tmp_path / name) for name in ("ours", "theirs"))
    assert sorted(path.name for path in (tmp_path / "ours").iterdir()) == ["certificate.pem", "key.pem"]
    assert (tmp_path / "ours/key.pem").stat().st_mode & 0o077 == 0
    with serving(ours) as (server, _):
        assert isinstance(first_event(server, ours), Opened)
        assert isinstance(first_event(server, theirs), Dropped)
        assert isinstance(first_event(server, PLAIN), Dropped)


@pytest.mark.parametrize(("issued_for", "outcome"), [("localhost", Opened), ("elsewhere.invalid", Dropped)])
def test_the_users_certificate_must_be_for_the_advertised_host(issued_for, outcome, tmp_path, monkeypatch):
    monkeypatch.setenv("DILOCO_TOKEN", "secret")
    for name, content in zip(("key", "certificate"), self_signed(issued_for), strict=True):
        (tmp_path / name).write_bytes(content)
    overrides = (
        f"network.key={tmp_path}/key",
        f"network.certificate={tmp_path}/certificate",
        "network.advertise=localhost",
    )
    check_certificate(network := make_spec(*overrides).network)
    security = both_ends(tmp_path, network)
    with serving(security, *overrides) as (server, _):
        assert isinstance(first_event(server, security), outcome)
    (tmp_path / "key").write_bytes(self_signed("another")[0])
    with pytest.raises(InputError, match="matches the certificate"):
        check_certificate(network)


def test_the_token_never_leaves_the_machine_in_the_clear():
    away = Target(0, "syncer.invalid:1", "syncer.invalid:1")
    with (
        Link(lambda: away, Dialling(NETWORK, PLAIN, TIMEOUT), SIZES) as link,
        pytest.raises(InputError, match="needs TLS"),
    ):
        next(events_of(link))
