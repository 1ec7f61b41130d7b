"""An hour of `chaos=storm` with two shards and links of 100 ms. Paced at 0.2 s.

In addition, islands join and leave, the coordinator and a shard are killed in turn, the wall clock is stepped by hours,
and three times an island turns faulty. Exits with 1 unless the run finishes with a good model, names only the faulty
islands, holds no more late than early, and leaves nothing behind.
"""

import contextlib
import os
import signal
import statistics
import subprocess
import sys
from collections import Counter, defaultdict

import psutil

from support.command import Background, events, status, summary
from support.wall_clock import WallClock

SECONDS, STEP_SECONDS, SAMPLE_SECONDS = 3600, 0.2, 5
JOB = (
    f"chaos=storm train.steps={round(SECONDS / STEP_SECONDS)} train.min_step_seconds={STEP_SECONDS} "
    "train.batch_size=4 checkpoint.every_seconds=10 eval.count=10 eval.tokens=8192 wandb.mode=offline "
    "topology.syncer_shards=2 topology.link_rtt_ms=100 failure.max_restarts=200"
).split()
FAULTY = {"island-1": ("negate", 0.2), "island-2": ("scale", 0.5), "island-3": ("negate", 0.8)}
FAULTS = (f"{{kind:{kind},target:{name},at_share:{at},seconds:120}}" for name, (kind, at) in FAULTY.items())
JOB.append(f"chaos.faults=[{','.join(FAULTS)}]")
GOOD_LOSS = 1.25  # the default job ends at 1.32, on a fifteenth of the tokens
# In samples: each turn has one of each. The last shard is left to the storm, to show what it keeps.
TURN, CLOCK_AT, JOIN_AT, LEAVE_AT, KILL_AT = 30, 2, 6, 14, 22
SKEWS = -3600, 7200, 0
GROWTH_ALLOWED = 1.15
LONG_LIFE = 36  # samples; the first third is left out, since a new process has yet to save or evaluate


def holdings(process):
    with process.oneshot():
        return Counter(MB=process.memory_info().rss / 1e6, threads=process.num_threads(), files=process.num_fds())


def listening_ports(processes):
    connections = (each for process in processes for each in process.net_connections())
    return {each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN}


class Ledger:
    def __init__(self, run):
        self._run, self.totals, self.incarnations, self.ports = run, [], defaultdict(list), set()

    def sample(self):
        with contextlib.suppress(psutil.Error, FileNotFoundError):
            processes = self._run.processes()
            held = {(process.pid, " ".join(process.cmdline())): holdings(process) for process in processes}
            files = (path for path in (self._run.directory / "checkpoints").rglob("*") if path.is_file())
            disk = {"MB of checkpoints": sum(path.stat().st_size for path in files) / 1e6, "processes": len(held)}
            self.ports |= listening_ports(processes)
            self.totals.append(sum(held.values(), Counter(disk)))
            for incarnation, each in held.items():
                self.incarnations[incarnation].append(each)


def early_and_late(samples, measure):
    """The medians of the third sixth, and of the last."""
    part = len(samples) // 6
    return [statistics.median(each[measure] for each in samples[at:][:part]) for at in (2 * part, -part)]


def injection(run, ledger, wall_clock):
    """Until the run ends. Gives the commands that added islands."""
    for tick in range(2 * SECONDS // SAMPLE_SECONDS):
        with contextlib.suppress(subprocess.TimeoutExpired):
            run.process.wait(SAMPLE_SECONDS)
            return
        ledger.sample()
        if tick % TURN == CLOCK_AT:
            wall_clock.step_to(SKEWS[tick // TURN % len(SKEWS)])
        elif tick % TURN == JOIN_AT:
            joiner = Background(run.directory, "join", run.directory, **wall_clock.environment)
            yield joiner
        elif tick % TURN == LEAVE_AT:
            joiner.process.terminate()
        elif tick % TURN == KILL_AT:
            syncer = status(run)["syncer"]
            if pid := syncer["shards"][0]["pid"] if tick // TURN % 2 else syncer["pid"]:
                with contextlib.suppress(ProcessLookupError):  # the storm was quicker
                    os.kill(pid, signal.SIGKILL)


def measure(scratch):
    with contextlib.ExitStack() as stack:
        wall_clock = WallClock(scratch / "skew", 0)
        run = stack.enter_context(Background.train(scratch / "run", *JOB, **wall_clock.environment))
        ledger = Ledger(run)
        run.until("checkpoint")
        commands = [run, *map(stack.enter_context, injection(run, ledger, wall_clock))]
        for command in commands:
            command.wait()
        left = [process for command in commands for process in command.processes()]
        left = psutil.wait_procs(left, timeout=30)[1]
        ports = ledger.ports & {each.laddr.port for each in psutil.net_connections() if each.status == "LISTEN"}
    result, counts = summary(run.directory), Counter(event["event"] for event in events(run.directory))
    yield (
        f"{result['state']} after {result['training_seconds'] / 60:.1f} min, at {result['goodput']:.1%} goodput: "
        f"{counts['chaos']} faults, {counts['syncer_started']} syncers, {counts['island_started']} starts of islands, "
        f"{counts['island_left']} leaves, {counts['checkpoint']} checkpoints"
    )
    named = {event["island"] for event in events(run.directory, "faulty_island")}
    yield f"held-out loss {result['eval_loss']:.3f}; named as faulty: {', '.join(sorted(named))}"
    yield f"left at the end: {len(left)} processes, and {len(ports)} of its {len(ledger.ports)} ports"
    growths = []
    for name in ledger.totals[0]:
        early, late = early_and_late(ledger.totals, name)
        growths.append(late / early)
        yield f"{name}, in all: {early:.1f} early, {late:.1f} late"
    # Restarts would hide a leak in the totals.
    long_lives = {
        incarnation: samples for incarnation, samples in ledger.incarnations.items() if len(samples) >= LONG_LIFE
    }
    for name in ("MB", "threads", "files"):
        pairs = {incarnation: early_and_late(samples, name) for incarnation, samples in long_lives.items()}
        (_, title), (early, late) = max(pairs.items(), key=lambda pair: pair[1][1] / pair[1][0])
        growths.append(late / early)
        yield f"{name}, in the worst of {len(pairs)} long-lived processes: {early:.1f} to {late:.1f} ({title[:60]})"
    has_trained_well = result["state"] == "finished" and result["eval_loss"] < GOOD_LOSS and named == FAULTY.keys()
    if not has_trained_well or left or ports or max(growths) > GROWTH_ALLOWED:
        sys.exit("The soak has failed.")
