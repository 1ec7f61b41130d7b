"""An island of `small` on a 4 Mbit/s link is killed and started again, here and in the first release."""

import contextlib
import json
import socket
import time

from benchmarks.figures import ratios, spread
from benchmarks.peers import FIRST_RELEASE, checked_out
from diloco_cli.launch.chaos.tcp_proxy import FarEnd, TcpProxy
from support.command import Background, diloco

MBPS, REPEATS, PAUSE_SECONDS = 4, 3, 22
JOB = """
    model=small data=synthetic topology.count=2 train.batch_size=1 train.steps=100000 train.min_step_seconds=1
    eval.count=1 wandb.mode=disabled failure.stragglers.action=none
""".split()


def rejoins(path, pause=0, **environment):
    """For each: the bytes down and the seconds until it is merged, the seconds away, and those of the transfer."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    manual = "platform=manual", "network.host=127.0.0.1", f"network.port={port}", f"run.dir={path}"
    assert diloco("train", *JOB, *manual, **environment).returncode == 0
    with contextlib.ExitStack() as stack:

        def start(command, *arguments):
            return stack.enter_context(Background(path, command, path, *arguments, **environment))

        def merged_after(moment):
            return run.until("round", after=moment, where=lambda round: "island-1" in round["islands"])["time"]

        proxy = stack.enter_context(contextlib.closing(TcpProxy([FarEnd(lambda: f"127.0.0.1:{port}")], 20, MBPS)))
        run, shaped = start("syncer"), ("island", "--name=island-1", f"--syncer={proxy.addresses[0]}")
        start("island", "--name=island-0")
        island = start(*shaped)
        for _ in range(REPEATS):
            run.until("checkpoint", after=merged_after(time.time()) + 10)
            island.kill_everything()
            killed = time.time()
            time.sleep(pause)
            island = start(*shaped)
            time.sleep(1)  # for what was on its way
            carried = proxy.carried["down"]
            while proxy.carried["down"] == carried:
                time.sleep(0.01)
            connected = time.time()
            joined = run.until("island_joined", after=killed, island="island-1")["time"]
            merged = merged_after(joined)
            yield proxy.carried["down"] - carried, merged - killed, connected - killed, joined - connected


def planned_transfer(away):
    pool = f"{{count:1,accelerator:cpu-1,link_gbps:{MBPS / 1e3},rtt_ms:20}}"
    fleet = "topology=fleet", f"topology.pools={{near:{{count:1,accelerator:cpu-1}},far:{pool}}}"
    job = (each for each in JOB if not each.startswith("topology."))
    result = diloco("plan", "--json", *job, *fleet, f"plan.restart_seconds={away}")
    assert result.returncode == 0, result.stderr
    plan = json.loads(result.stdout)
    return 4 * plan["parameters"], plan["links"][1]["replay_seconds"]


def described(name, samples):
    fetched, merged, away, transfer = zip(*samples, strict=True)
    exact, planned = zip(*map(planned_transfer, away), strict=True)
    yield (
        f"{name}: {ratios(fetched, exact, '.1%')} of an exact copy; away {spread(away, '.1f')} s, transfer "
        f"{spread(transfer, '.1f')} s, merged {spread(merged, '.1f')} s after the kill"
    )
    if name != FIRST_RELEASE:
        yield f"  the plan gives {spread(planned, '.1f')} s of transfer; it took {ratios(transfer, planned)} of that"


def measure(scratch):
    now, then = (
        list(rejoins(scratch / "now")),
        list(rejoins(scratch / "then", **checked_out(FIRST_RELEASE, scratch / "release"))),
    )
    yield from described("at once", now)
    yield from described(FIRST_RELEASE, then)
    yield f"it is merged {ratios([each[1] for each in then], [each[1] for each in now], '.1f')} times sooner"
    yield from described(f"after {PAUSE_SECONDS} s", list(rejoins(scratch / "late", PAUSE_SECONDS)))
