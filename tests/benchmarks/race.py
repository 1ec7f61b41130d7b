"""The time to a held-out loss on real processes, against torchft's DiLoCo and data-parallel training in bf16.

Four replicas train `tiny_llama` on the same text, from the same weights, with Muon and steps that are paced at 0.2 s.
On the rough course, one replica is three times slower, one is killed each minute, and all traffic shares a delay line.
Its rate is a sixth of what data-parallel training would need, where `+experiment=gemma12b` has a fortieth. The calm
course has none of that. Each side has a budget that ends just under the target. The peers have tuned settings, and we
have the defaults, with the link not declared. The clock starts with the first step.
"""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.delay_line import DelayLine
from benchmarks.figures import ratios, spread
from benchmarks.losses import SEEDS
from benchmarks.peers import python_with
from benchmarks.plots import draw_bars
from diloco_cli.data.order import DataOrder
from diloco_cli.spec.abstract_model import AbstractModel
from diloco_cli.store.directory import RunDirectory
from support.command import Background, events, eventually
from support.specs import make_spec

TARGET = 1.5
REPLICAS = 4
STEP_SECONDS = 0.2
KILL_SECONDS = 60  # between two kills; the first comes after half of that
JOB = "model=tiny_llama", "eval.tokens=16384", "wandb.mode=disabled"


class Course(NamedTuple):
    rtt_ms: float
    mbps: float | None
    slowdown: float  # of the last replica
    has_kills: bool
    steps: int  # our budget, for each island
    peers: dict[str, dict]  # each peer's role in race_side.py, budget and settings


def _torchft(replicas, steps, period, overlap, outer_lr, outer_momentum):
    """Its join timeout stays long. A short one drops quick replicas as well as the slow one, and is slower."""
    lighthouse = {"heartbeat_timeout_ms": 1500, "join_timeout_ms": 60_000, "quorum_tick_ms": 10}
    job = {"role": "torchft", "replicas": replicas, "steps": steps, "period": period, "overlap": overlap}
    outer = {"outer_lr": outer_lr, "outer_momentum": outer_momentum, "lr_factor": 1.4, "decay_factor": 0.4}
    return job | outer | {"lighthouse": lighthouse}


# A peer waits for its slowest replica, so it does best on the three quick machines alone.
ROUGH_PEERS = {
    "torchft": _torchft(3, steps=592, period=16, overlap=4, outer_lr=1.1, outer_momentum=0.45),
    "data-parallel": {"role": "data_parallel", "replicas": 3, "steps": 320},
}
CALM_PEERS = {
    "torchft": _torchft(4, steps=340, period=2, overlap=0, outer_lr=1.5, outer_momentum=0.1),
    "data-parallel": {"role": "data_parallel", "replicas": 4, "steps": 265},
}
COURSES = {
    "rough": Course(rtt_ms=50, mbps=10, slowdown=3, has_kills=True, steps=385, peers=ROUGH_PEERS),
    "calm": Course(rtt_ms=0, mbps=None, slowdown=1, has_kills=False, steps=310, peers=CALM_PEERS),
}


def seconds_to_target(began, evaluations):
    """Interpolates between the two evaluations around the target. Each is a time and a loss."""
    for (early, high), (late, low) in itertools.pairwise(evaluations):
        if low <= TARGET < high:
            return early + (late - early) * (high - TARGET) / (high - low) - began
    raise RuntimeError(f"A side never reached a loss of {TARGET}, and needs a larger budget: {evaluations}")


def kill_in_turns(course, began, is_over, kill):
    """Kills each of the quick replicas but the first in turn, until the run is over. The first one evaluates."""
    victims = itertools.cycle(range(1, REPLICAS - 1))
    due = began + KILL_SECONDS / 2
    while not is_over():
        if course.has_kills and time.time() >= due:
            kill(next(victims))
            due += KILL_SECONDS
        time.sleep(0.02)


def ours(directory, course, seed):
    job = [
        *JOB,
        f"seed={seed}",
        f"train.steps={course.steps}",
        f"train.min_step_seconds={STEP_SECONDS}",
        "eval.count=12",
    ]
    if course.slowdown > 1:
        slow = f"kind:slow_compute,target:island-{REPLICAS - 1},at_step:1,seconds:9999,slowdown:{course.slowdown}"
        # The fault would end with its process, and the peers cannot replace a slow machine either.
        job += [f"chaos.faults=[{{{slow}}}]", "failure.stragglers.action=report"]
    with DelayLine() as line:
        line.shape(rtt_ms=course.rtt_ms, mbps=course.mbps)
        with Background(directory, "train", f"run.dir={directory}", *job, prefix=line.prefix) as run:
            began = run.until("step")["time"] - STEP_SECONDS
            kill_in_turns(
                course,
                began,
                is_over=lambda: run.process.poll() is not None,
                kill=lambda rank: os.kill(run.pid(f"island-{rank}"), signal.SIGKILL),
            )
            assert run.wait() == 0, run.output
    return seconds_to_target(began, [(event["time"], event["loss"]) for event in events(directory, "eval")])


def save_job(folder, our_directory):
    """Writes the first weights and the text of one of our runs, for the peers."""
    run = RunDirectory(our_directory)
    spec = run.read_spec()
    rows = DataOrder.of(spec).rows(range(2 * spec.budget // spec.train.seq_len))
    folder.mkdir()
    np.savez(folder / "weights.npz", **AbstractModel(spec.model.architecture(), "float32").initialize(spec.seed))
    np.save(folder / "training.npy", [row.tokens for row in rows])
    np.save(folder / "held_out.npy", run.read_held_out())


class Peer(contextlib.ExitStack):
    """Runs a peer's processes in a delay line of their own, and starts those again that have died."""

    def __init__(self, folder, job, course, settings):
        super().__init__()
        folder.mkdir(parents=True)
        self._folder = folder
        self._course = course
        self._line = self.enter_context(DelayLine()).shape(rtt_ms=course.rtt_ms, mbps=course.mbps)
        spec = make_spec(
            *JOB, "method=data_parallel", f"topology.count={settings['replicas']}", f"train.steps={settings['steps']}"
        )
        optimizer = spec.optimizer.model_dump()
        optimizer["lr"] *= settings.get("lr_factor", 1)
        optimizer["weight_decay"] *= settings.get("decay_factor", 1)
        self._settings = settings | {"job": str(job), "folder": str(folder), "optimizer": optimizer, "life": 0}
        self._settings |= {"batch_size": spec.train.batch_size}
        self._python = python_with("torchft")
        self._ranks = range(settings["replicas"])
        self._replicas = {}

    def race(self):
        if "lighthouse" in self._settings:
            self._start("lighthouse", "lighthouse")
            eventually(lambda: "listening" in (self._folder / "lighthouse.log").read_text(), "the lighthouse")
        for rank in self._ranks:
            self._start_replica(rank)
        began = eventually(self._steps, "the first step")[0]["began"]
        kill_in_turns(self._course, began, self._is_over, self._kill)
        assert self._replicas[0].returncode == 0, (self._folder / "0.log").read_text()
        return seconds_to_target(began, [(step["time"], step["loss"]) for step in self._steps() if "loss" in step])

    def _is_over(self):
        for rank in self._ranks[1:]:
            if self._replicas[rank].poll() and self._settings["role"] == "torchft":
                self._start_replica(rank)
        return self._replicas[0].poll() is not None

    def _kill(self, rank):
        """Data-parallel training is told of the loss at once, and starts all its processes again."""
        ranks = [rank] if self._settings["role"] == "torchft" else self._ranks
        self._settings["life"] += 1
        for victim in ranks:
            self._replicas[victim].kill()
        for victim in ranks:
            self._replicas[victim].wait()
            self._start_replica(victim)

    def _start_replica(self, rank):
        seconds = STEP_SECONDS * (self._course.slowdown if rank == REPLICAS - 1 else 1)
        self._replicas[rank] = self._start(self._settings["role"], str(rank), rank=rank, step_seconds=seconds)

    def _start(self, role, name, **own):
        program = Path(__file__).with_name("race_side.py")
        command = [*self._line.prefix, self._python, "-P", program, role, json.dumps(self._settings | own)]
        environment = {"PATH": os.environ["PATH"], "GLOO_SOCKET_IFNAME": "lo"}
        with (self._folder / name).open("a") as steps, (self._folder / f"{name}.log").open("a") as log:
            process = self.enter_context(subprocess.Popen(command, stdout=steps, stderr=log, env=environment))
        self.callback(process.kill)
        return process

    def _steps(self):
        whole_lines = (self._folder / "0").read_text().split("\n")[:-1]
        return [json.loads(line) for line in whole_lines if line.startswith("{")]


def theirs(folder, job, course):
    """Returns each peer's seconds. The peers mostly wait, so they run side by side."""
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as threads:
        peers = [
            stack.enter_context(Peer(folder / str(number), job, course, settings))
            for number, settings in enumerate(course.peers.values())
        ]
        return dict(zip(course.peers, threads.map(Peer.race, peers), strict=True))


def measure(scratch):
    panels = {}
    for name, course in COURSES.items():
        times = {"diloco": [], **{peer: [] for peer in course.peers}}
        for seed in SEEDS:
            directory = scratch / f"{name}-{seed}"
            times["diloco"].append(ours(directory, course, seed))
            job = scratch / f"{name}-{seed}-job"
            save_job(job, directory)
            for peer, seconds in theirs(scratch / f"{name}-{seed}-peers", job, course).items():
                times[peer].append(seconds)
            yield f"{name}, seed {seed}: " + ", ".join(f"{side} {found[-1]:.0f} s" for side, found in times.items())
        yield f"{name}, diloco: {spread(times['diloco'], '.0f')} s"
        for peer in course.peers:
            yield f"{name}, {peer}: {spread(times[peer], '.0f')} s; {ratios(times[peer], times['diloco'])} times ours"
        panels[f"Seconds to a held-out loss of {TARGET}, on the {name} course"] = ".0f", times
        draw_bars("race", panels)
