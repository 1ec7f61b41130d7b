"""What one island's transport carries over a delay line, beside bare TCP and beside the plan.

An island's `Link` and a syncer's `Server` send each other payloads of 32 MB with TLS off, first up and then down.
"""

import json
import os
import queue
import socket
import subprocess
import sys
import threading
import time

from benchmarks.delay_line import JUMBO, DelayLine
from diloco_cli.protocol import messages as m
from diloco_cli.transport.call import Dialling, Target
from diloco_cli.transport.client import Link, Opened
from diloco_cli.transport.security import Security
from diloco_cli.transport.server import Server
from diloco_cli.transport.sizes import Sizes
from support.command import DILOCO, Background, diloco
from support.specs import make_spec

SIZES = Sizes(fragments=24, contribution=2**25, update=2**25, exact=2**28)
WARM_UP_SECONDS, SECONDS = 4, 6
LINK_MBPS = 1000  # where the plan is compared, so that the link sets the limit and not this machine's cores


def gigabits_per_second(count_bytes):
    time.sleep(WARM_UP_SECONDS)
    before, began = count_bytes(), time.monotonic()
    time.sleep(SECONDS)
    return 8e-9 * (count_bytes() - before) / (time.monotonic() - began)


def bare_tcp(connections):
    received, listener = [0] * connections, socket.create_server(("127.0.0.1", 0))

    def send(end):
        block = bytes(2**20)
        while True:
            end.sendall(block)

    def receive(end, index):
        buffer = bytearray(2**20)
        while True:
            received[index] += end.recv_into(buffer, 0, socket.MSG_WAITALL)

    for _ in range(connections):
        threading.Thread(target=lambda: send(socket.create_connection(listener.getsockname())), daemon=True).start()
    for index in range(connections):
        threading.Thread(target=receive, args=[listener.accept()[0], index], daemon=True).start()
    return [gigabits_per_second(lambda: sum(received))]


def transport(streams, declared_gbps=None):
    """Both ends in this process. A payload is sent whenever one arrives, so three are always on their way."""
    network, security, payload = (
        make_spec(f"network.streams={streams}").network,
        Security("x"),
        memoryview(bytes(SIZES.encoded)),
    )
    revision, arrived = m.Revision(m.INITIAL, 0), queue.SimpleQueue()
    server = Server(network, security, lambda *_: SIZES, 20, arrived.put)
    link = Link(
        lambda: Target(0, server.address, server.address), Dialling(network, security, 20, declared_gbps), SIZES
    )
    connection = next(event for event in link.inbox.take(20) if isinstance(event, Opened)).connection
    number = arrived.get().connection

    def at_syncer():
        while not isinstance(getattr(arrived.get(), "message", None), m.Contribution):
            pass
        return 1

    def measure_one(send, await_some, count_bytes):
        is_over = threading.Event()

        def keep_sending():
            on_their_way = 0
            while on_their_way or not is_over.is_set():
                for _ in range(0 if is_over.is_set() else 3 - on_their_way):
                    send()
                    on_their_way += 1
                on_their_way -= await_some()

        (sender := threading.Thread(target=keep_sending)).start()
        rate = gigabits_per_second(count_bytes)
        is_over.set()
        sender.join()
        return rate

    contribution = m.Contribution(0, 0, False, revision, steps=1, payload=payload)
    update = m.Update(0, revision, m.Usage(0, 0, 0), revision=revision, payload=payload)
    far_end = server._peers[number].connection
    return [
        measure_one(lambda: connection.send(contribution), at_syncer, lambda: far_end.bytes_received),
        measure_one(
            lambda: server.send(number, update), lambda: len(link.inbox.take(20)), lambda: connection.bytes_received
        ),
    ]


def through(line, *arguments):
    command = *line.prefix, sys.executable, "-m", "benchmarks.throughput", *map(str, arguments)
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def planned(rtt_ms, streams):
    pool = f"topology.pools.west={{rtt_ms:{rtt_ms},link_gbps:{LINK_MBPS / 1e3}}}"
    plan = json.loads(diloco("plan", "+experiment=gemma12b", pool, f"network.streams={streams}", "--json").stdout)
    return plan["links"][0]["island_gbps"], plan["links"][0]["streams"]


def doctor(line, directory):
    job = "topology.count=1", "train.steps=9999", "train.min_step_seconds=1", "wandb.mode=disabled"
    with Background(directory, "train", f"run.dir={directory}", *job, prefix=line.prefix) as run:
        run.until("step")
        link = f"--syncer={run.until('syncer_started')['address']}", f"--secrets={directory}/secrets"
        command = *line.prefix[1:], DILOCO, "doctor", "--quick", "--json", *link
        result = diloco(*command, program=line.prefix[0], XDG_STATE_HOME=str(directory / "state"))
    readings = (each for each in json.loads(result.stdout)["readings"] if each["subject"] == "link")
    return ", ".join(f"{each['measure']} {each['value']:.3g} {each['unit']}" for each in readings)


def rates(gigabits):
    return " and ".join(f"{each:.2f}" for each in gigabits)


def measure(scratch):
    with DelayLine(JUMBO) as line:
        yield f"no delay: {rates(through(line, 'transport', 'auto'))} Gbit/s up and down"
        for loss in (0, 0.001):
            line.shape(rtt_ms=100, loss=loss)
            (bare,), one, auto = (
                through(line, "tcp", 20),
                through(line, "transport", 1),
                through(line, "transport", "auto"),
            )
            yield (
                f"100 ms, {loss:.1%} loss: {rates(auto)} Gbit/s; {min(auto) / bare:.0%} of 20 bare connections "
                f"({bare:.2f}), and {min(auto) / max(one):.1f} times one stream ({rates(one)})"
            )
        yield f"doctor at 100 ms: {doctor(line.shape(rtt_ms=100), scratch / 'run')}"
        for rtt_ms in (35, 100, 200):
            line.shape(rtt_ms=rtt_ms, mbps=LINK_MBPS)
            for streams in (1, "auto"):
                (expected, count), found = (
                    planned(rtt_ms, streams),
                    through(line, "transport", streams, LINK_MBPS / 1e3),
                )
                error = max((expected / each - 1 for each in found), key=abs)
                figures = f"planned {expected:.2f} Gbit/s, measured {rates(found)}"
                yield f"{rtt_ms} ms, {count} streams: {figures} ({error:+.0%})"
        yield f"200 ms, with the link's rate not declared: {rates(through(line, 'transport', 'auto'))} Gbit/s"


if __name__ == "__main__":
    kind, streams, *declared_gbps = sys.argv[1:]
    print(
        json.dumps(bare_tcp(int(streams)) if kind == "tcp" else transport(streams, *map(float, declared_gbps))),
        flush=True,
    )
    os._exit(0)  # its threads never end
