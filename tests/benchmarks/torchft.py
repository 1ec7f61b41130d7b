"""What a fault costs the others, against torchft's DiLoCo: 3 islands of 4M parameters, paced at 0.2 s, H = 24, tau = 2.

Faults come at moments that are spread evenly over a period, and inside a sync, since torchft's replicas wait only when
they sync. Our islands have rounds in flight at every moment.
"""

import contextlib
import functools
import itertools
import json
import os
import signal
import statistics
import subprocess
import time
from pathlib import Path

import psutil

from benchmarks.figures import gaps, spread, step_times, whole_rounds
from benchmarks.peers import LOOPBACK_ONLY, python_with
from support.command import Background, eventually, merged_again

STEP_SECONDS, PERIOD, OVERLAP, REPEATS = 0.2, 24, 2, 3
CYCLE_SECONDS = PERIOD * STEP_SECONDS
FAULT_SECONDS = 2 * CYCLE_SECONDS
TIMEOUTS = {
    "default": {"lighthouse": {"join_timeout_ms": 60_000}},  # as the `torchft_lighthouse` command has it
    "tight": {"lighthouse": {"heartbeat_timeout_ms": 300, "join_timeout_ms": 1500}, "operations": 1},
}
FAULTS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}
VICTIM, *SURVIVORS = NAMES = "island-0", "island-1", "island-2"


class Ours(contextlib.ExitStack):
    def __init__(self, directory):
        super().__init__()
        slow = f"{{kind:slow_compute,target:{VICTIM},at_step:{3 * PERIOD},seconds:{(REPEATS + 0.5) * FAULT_SECONDS}}}"
        settings = f"""
            model=small topology.count=3 optimizer=adamw optimizer.lr=1e-3 train.batch_size=1 train.seq_len=16
            train.steps=99999 train.min_step_seconds={STEP_SECONDS} method.period={PERIOD} method.overlap={OVERLAP}
            eval.count=1 checkpoint.every_seconds=9999 wandb.mode=disabled chaos.faults=[{slow}]
        """
        self._run = self.enter_context(Background.train(directory, *settings.split()))

    def until_all_are_merged(self):
        merged_again(self._run, *NAMES)

    @contextlib.contextmanager
    def slowed(self):
        yield self._run.until("chaos")["time"]
        time.sleep(FAULT_SECONDS / 2)

    def inject(self, number):
        os.kill(self._run.pid(VICTIM), number)

    def timelines(self):
        return [step_times(self._run.directory)[name] for name in SURVIVORS]

    def remark(self, start, end):
        return f"{whole_rounds(self._run.directory, SURVIVORS, start, end):.0%} of scheduled rounds have both"


class Theirs(contextlib.ExitStack):
    """torchft listens on every interface, so its processes share a network namespace with the lighthouse."""

    def __init__(self, directory, python, timeouts):
        super().__init__()
        directory.mkdir()
        self._directory, self._python = directory, python
        self._settings = timeouts | {"step_seconds": STEP_SECONDS, "period": PERIOD, "overlap": OVERLAP}
        lighthouse = self._start(LOOPBACK_ONLY, "lighthouse", "lighthouse")
        eventually(lambda: "Lighthouse listening" in (directory / "lighthouse.log").read_text(), "the lighthouse")
        self._beside = "nsenter", f"--target={lighthouse.pid}", "--user", "--net", "--preserve-credentials"
        self._victim, *_ = (self._start(self._beside, "replica", name) for name in NAMES)

    def _start(self, prefix, role, name):
        program = Path(__file__).with_name("torchft_side.py")
        command = [*prefix, self._python, "-P", program, role, json.dumps(self._settings | {"name": name})]
        environment = {"PATH": os.environ["PATH"], "GLOO_SOCKET_IFNAME": "lo"}
        with (self._directory / name).open("a") as steps, (self._directory / f"{name}.log").open("a") as log:
            process = self.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=steps, stderr=log, env=environment)
            )
        self.callback(process.kill)
        return process

    def _steps(self, name):
        return [json.loads(line) for line in (self._directory / name).read_text().split("\n")[:-1] if line[:1] == "{"]

    def until_all_are_merged(self):
        """Returns just after a sync. A replica that has exited is started again, as its scheduler would."""

        def are_merged():
            if self._victim.poll() is not None:
                self._victim = self._start(self._beside, "replica", VICTIM)
            return all(any(s["time"] > asked and s["merged"] == 3 for s in self._steps(name)) for name in NAMES)

        asked = time.time()
        eventually(are_merged, "a sync of all the replicas")

    @contextlib.contextmanager
    def slowed(self):
        time.sleep(FAULT_SECONDS)
        self._victim.send_signal(signal.SIGUSR1)
        yield time.time()
        self._victim.send_signal(signal.SIGUSR1)

    def inject(self, number):
        self._victim.send_signal(number)

    def strike_in_next_sync(self, number):
        os.write(self._victim.stdin.fileno(), b"%d\n" % number)
        victim = psutil.Process(self._victim.pid)
        eventually(lambda: victim.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE), "the fault")

    def timelines(self):
        return [[step["time"] for step in self._steps(name)] for name in SURVIVORS]

    def remark(self, start, end):
        merged = [step["merged"] for step in self._steps(SURVIVORS[0]) if start < step["time"] <= end]
        return f"the slow one is in {merged.count(3)} of {sum(map(bool, merged))} syncs"


def beside_a_slow_island(fleet):
    fleet.until_all_are_merged()
    with fleet.slowed() as began:
        time.sleep(REPEATS * FAULT_SECONDS)
    end, timelines = began + REPEATS * FAULT_SECONDS, fleet.timelines()
    calm = statistics.mean(gaps(timelines, began - FAULT_SECONDS, began))
    rate = calm / statistics.mean(gaps(timelines, began, end))
    return f"beside one that is 3 times slower, {rate:.1%} of the step rate; {fleet.remark(began, end)}"


def longest_pause(fleet, number, phase):
    """Of a fault at that share of a period, or for None inside a sync."""
    fleet.until_all_are_merged()
    time.sleep((phase or 0) * CYCLE_SECONDS)
    injected = time.time()
    fleet.inject(number) if phase else fleet.strike_in_next_sync(number)
    time.sleep(FAULT_SECONDS)
    end = time.time()
    if number == signal.SIGSTOP:
        fleet.inject(signal.SIGCONT)
    eventually(lambda: all(times[-1] > end for times in fleet.timelines()), "a pause to end")
    last = max(next(at for at in times if at > end) for times in fleet.timelines())
    return max(gaps(fleet.timelines(), injected, last)) - STEP_SECONDS


def trials(name, start, folder, moments, shares_a_fleet):
    folders = (folder.with_name(f"{folder.name}-{number}") for number in itertools.count())
    with contextlib.ExitStack() as stack:
        fleet = stack.enter_context(start(next(folders)))
        yield f"{name}: {beside_a_slow_island(fleet)}"
        for (when, phases), (fault, number) in itertools.product(moments.items(), FAULTS.items()):
            pauses = []
            for phase in phases:
                if not shares_a_fleet:
                    stack.close()
                    fleet = stack.enter_context(start(next(folders)))
                pauses.append(longest_pause(fleet, number, phase))
            yield f"{name}: longest pause after a {fault} {when}, {spread(pauses, '.2f')} s"


def measure(scratch):
    even = [(repeat + 0.5) / REPEATS for repeat in range(REPEATS)]
    yield from trials("diloco", Ours, scratch / "diloco", {"at any moment": even}, shares_a_fleet=True)
    moments = {"between syncs": even, "inside a sync": [None] * REPEATS}
    for name, timeouts in TIMEOUTS.items():
        start = functools.partial(Theirs, python=python_with("torchft"), timeouts=timeouts)
        # With tight timeouts, replicas that a fault has put out of phase go on syncing in twos.
        yield from trials(f"torchft, {name}", start, scratch / name, moments, shares_a_fleet=name == "default")
