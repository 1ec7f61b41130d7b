"""What a fault costs, with 4 islands paced at 0.1 s and default deadlines. Medians of three, with their range."""

import contextlib
import os
import signal
import statistics
import time

from benchmarks.figures import gaps, spread, step_times
from diloco_cli.launch.chaos.tcp_proxy import FarEnd, TcpProxy
from diloco_cli.store.directory import RunDirectory
from support.command import Background, events, merged_again

STEP_SECONDS = 0.1
PACED = "train.steps=100000", f"train.min_step_seconds={STEP_SECONDS}", "eval.count=1"
WINDOW = 10  # seconds before a fault, and after it, over which rates are compared
REPEATS = 3


def training(run):
    return run.until("round", after=time.time(), where=lambda round: len(round["islands"]) == 4)["islands"]


def injection(run, name, number, calm_seconds=WINDOW):
    time.sleep(calm_seconds)
    injected = time.time()
    os.kill(run.pid(name), number)
    return injected


def survivors_fared(run, names, injected):
    """Their step rate against the window before, their longest pause, and the share of rounds with all of them."""
    times = step_times(run.directory)
    steps = [times[name] for name in names]
    before, after = gaps(steps, injected - WINDOW, injected), gaps(steps, injected, injected + WINDOW)
    rounds = [round for round in events(run.directory, "round") if injected < round["time"] <= injected + WINDOW]
    complete = sum(set(names) <= set(round["islands"]) for round in rounds) / (WINDOW / statistics.mean(before))
    return statistics.mean(before) / statistics.mean(after), max(after) - STEP_SECONDS, complete


def describe_survivors(fault, samples):
    rates, pauses, rounds = zip(*samples, strict=True)
    return (
        f"{fault}: survivors keep {spread(rates, '.1%')} of their step rate; longest pause {spread(pauses, '.2f')} s; "
        f"{spread(rounds, '.0%')} of scheduled rounds have them all"
    )


def island_faults(run):
    killed, frozen, rejoined = [], [], []
    for _ in range(REPEATS):
        victim, *survivors = training(run)
        injected = injection(run, victim, signal.SIGKILL)
        time.sleep(WINDOW)
        back = run.until("round", after=injected + 1, where=lambda round: len(round["islands"]) == 4)
        rejoined.append(back["time"] - injected)
        killed.append(survivors_fared(run, survivors, injected))
        injected = injection(run, victim, signal.SIGSTOP)
        time.sleep(WINDOW)
        os.kill(run.pid(victim), signal.SIGCONT)
        frozen.append(survivors_fared(run, survivors, injected))
    yield describe_survivors("SIGKILL of an island", killed)
    yield describe_survivors("SIGSTOP of an island for 10 s", frozen)
    yield f"a killed island is merged again after {spread(rejoined, '.1f')} s"


def standby(run):
    delays, injected = [], 0
    for _ in range(REPEATS):
        spare = run.until("island_standby", after=injected)["island"]
        injected = injection(run, training(run)[0], signal.SIGKILL, calm_seconds=3)
        delays.append(merged_again(run, spare)["time"] - injected)
    yield f"a standby is merged after {spread(delays, '.1f')} s"


def syncer_faults(run, policy):
    delays, pauses = [], []
    for _ in range(REPEATS):
        islands = training(run)
        injected = injection(run, "syncer", signal.SIGKILL, calm_seconds=5)
        began = run.until("training_began", after=injected)
        delays.append(run.until("round", after=began["time"])["time"] - injected)
        pauses.append(survivors_fared(run, islands, injected)[1])
        assert began["source"] == "islands"
        assert not [event for event in events(run.directory, "island_started") if event["time"] > injected]
    yield f"{policy}: rounds resume after {spread(delays, '.1f')} s; longest pause {spread(pauses, '.2f')} s"


def throttled_copy(run):
    directory, address = RunDirectory(run.directory), events(run.directory, "syncer_started")[-1]["address"]
    name = directory.add_joiner(directory.read_spec(), first_index=4)
    with (
        contextlib.closing(TcpProxy([FarEnd(lambda: address)], mbps=0.52)) as proxy,
        Background(run.directory, "island", run.directory, f"--name={name}", f"--syncer={proxy.addresses[0]}"),
    ):
        first_byte = run.until("traffic", island=name)["time"]
        joined = run.until("island_joined", island=name)["time"]
        first = merged_again(run, name)["time"]
        time.sleep(WINDOW)
        rounds = [round for round in events(run.directory, "round") if round["time"] > first]
    cycles = sum(first_byte < round["time"] < joined for round in events(run.directory, "round")) / 24
    share = sum(name in round["islands"] for round in rounds) / len(rounds)
    yield f"at 65 kB/s a joiner's copy lasts {cycles:.1f} cycles; it is then in {share:.0%} of rounds"


def measure(scratch):
    with Background.train(scratch / "restart", *PACED) as run:
        yield from island_faults(run)
        yield from syncer_faults(run, "restart")
        yield from throttled_copy(run)
    with Background.train(scratch / "standby", *PACED, "failure.standby=1") as run:
        yield from standby(run)
    with Background.train(scratch / "promote", *PACED, "failure.syncer=promote") as run:
        yield from syncer_faults(run, "promote")
