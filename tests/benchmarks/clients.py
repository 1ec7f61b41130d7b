"""A real syncer of `model=small` under `method=streaming`, with 8 and with 64 scripted clients that answer at once.

The last release's syncer and transport take turns with these, under this same script.
"""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import msgspec
import numpy as np
import psutil

from benchmarks.figures import ratios, spread
from benchmarks.merging import random_payload
from benchmarks.peers import checked_out
from diloco_cli.algorithm.fragments import Layout
from diloco_cli.algorithm.payloads import Payloads
from diloco_cli.algorithm.portions import Portion
from diloco_cli.launch.preparation.opening import prepare
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.participant.identity import identity
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.protocol.synchronous import SynchronousParticipant
from diloco_cli.spec.abstract_model import AbstractModel
from diloco_cli.transport.call import Dialling, Target
from diloco_cli.transport.channel import Caller
from diloco_cli.transport.client import Arrived, Link, Opened
from diloco_cli.transport.security import Security
from diloco_cli.transport.sizes import Sizes
from support.command import Background
from support.specs import make_spec

REPEATS, WINDOWS, SECONDS = 3, 2, 6
RELEASE = "085ed38"
SETTINGS = """
    model=small method=streaming compression=int4 data=synthetic train.steps=100000 eval.count=1 wandb.mode=disabled
    checkpoint.every_seconds=9999 failure.stragglers.action=none plan.must_fit=false
""".split()


def client(spec, island, layout, link, is_over):
    """The island's real protocol and transport, with steps that take no time and a model of zeros."""
    protocol = SynchronousParticipant(ProtocolSettings(spec), identity(spec, island, incarnation=1), [0] * layout.count)
    contribution, connection = random_payload(layout, np.random.default_rng(0)), None
    payloads = {m.Contribution: contribution, m.Copy: memoryview(bytes(4 * layout.size))}
    to_do = []
    while not is_over.is_set():
        for event in link.inbox.take(timeout=0.5 if protocol.obstacle() and not to_do else 0):
            if isinstance(event, Opened):
                connection = event.connection
                connection.send(protocol.connect(event.number, age=0))
            elif isinstance(event, Arrived):
                to_do += protocol.receive(event.number, event.message)
        for task in to_do + protocol.answer(unsent=0):
            if isinstance(task, m.Copy) or (isinstance(task, m.Contribution) and task.steps):
                connection.send(msgspec.structs.replace(task, payload=payloads[type(task)]), more=True)
            elif isinstance(task, m.ToSyncer):
                connection.send(task, more=True)
        if connection:
            connection.flush()
        to_do = []
        if not protocol.obstacle():
            protocol.begin_step()
            to_do = protocol.end_step(0.001, {})


def serve(path, count):
    """A round's milliseconds, and those of the syncer's CPU; and its megabytes around each window."""
    run, spec, _ = prepare(make_spec(f"run.dir={path}", f"topology.count={count}", *SETTINGS))
    layout = Layout.of(AbstractModel(spec.model.architecture(), "float32").weights, spec.method.fragments)
    security, sizes, is_over = (
        Security.of_island(run.secrets, spec.network),
        Sizes.of(Payloads.of(spec, layout)),
        threading.Event(),
    )
    with Background(path, "syncer", path) as syncer, contextlib.ExitStack() as stack:
        address, process, marks = syncer.until("syncer_started")["address"], psutil.Process(syncer.process.pid), []
        for island in spec.islands:
            link = stack.enter_context(
                Link(
                    lambda: Target(0, address, address),
                    Dialling(spec.network, security, 20),
                    sizes,
                    Caller(tuple(Portion.whole(layout).spans), island.name),
                )
            )
            threading.Thread(target=client, args=(spec, island, layout, link, is_over)).start()
        stack.callback(is_over.set)
        for after in (0, *[SECONDS] * WINDOWS):
            time.sleep(after)
            round = syncer.until("round", after=time.time(), where=lambda event: event["round"] >= 24)
            assert len(round["islands"]) == count
            marks.append((round["round"], round["time"], sum(process.cpu_times()[:2]), process.memory_info().rss / 1e6))
    rounds, seconds, cpu, _ = np.subtract(marks[-1], marks[0])
    return 1e3 * seconds / rounds, 1e3 * cpu / rounds, *(mark[-1] for mark in marks)


def served(script, environment, path, count):
    command = sys.executable, script, path, str(count)
    return json.loads(subprocess.run(command, env=os.environ | environment, capture_output=True, check=True).stdout)


def measure(scratch):
    release = scratch / "release"
    checked_out(RELEASE, release)
    script = Path(__file__).read_text().replace("launch.preparation.opening", "launch.prepare")
    (release / "clients.py").write_text(script)
    (scratch / "clients.py").write_text(Path(__file__).read_text())
    sides = {
        "8 clients": (scratch / "clients.py", {}, 8),
        "64 clients": (scratch / "clients.py", {}, 64),
        f"64 clients at {RELEASE}": (release / "clients.py", {"PYTHONPATH": f"{release}:{release}/tests"}, 64),
    }
    taken = {name: [] for name in sides}
    for number, (_, name) in enumerate(itertools.product(range(REPEATS), sides)):
        script, environment, count = sides[name]
        taken[name].append(served(script, environment, scratch / str(number), count))
    few, many, released = (list(zip(*samples, strict=True)) for samples in taken.values())
    for name, (milliseconds, cpu, *memory) in zip(taken, (few, many, released), strict=True):
        yield f"{name}: {spread(milliseconds, '.1f')} ms a round; the syncer's CPU {spread(cpu, '.1f')} ms"
        yield f"  its MB, every {SECONDS} s: {', '.join(spread(each, '.0f') for each in memory)}"
    time_ratio, cpu_ratio = (ratios(many[column], few[column], ".1f") for column in (0, 1))
    yield f"8 times the clients take {time_ratio} times as long, and {cpu_ratio} times the CPU"
    yield f"64 clients get {ratios(released[0], many[0])} times the rounds of {RELEASE}"


if __name__ == "__main__":
    # Each thread that waits for the GIL wakes this often. At the default, hundreds of them can stall all the clients.
    sys.setswitchinterval(0.2)
    print(json.dumps(serve(Path(sys.argv[1]), int(sys.argv[2]))))
