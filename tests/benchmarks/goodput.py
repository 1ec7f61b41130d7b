"""Goodput of 4 islands paced at 0.2 s, when one is killed every 15 s on average. All runs meet the same schedule."""

import random
import time

from benchmarks.figures import spread
from support.command import Background, diloco, events, summary

ISLANDS, WINDOWS, KILLS, SECONDS = 4, 3, 3, 45  # the last two for each window
PACED = "train.min_step_seconds=0.2", "train.batch_size=4", "eval.count=1", "wandb.mode=disabled"
RUNS = {
    "decoupled": (),
    "decoupled, at a long run's period": ("method.period=24",),
    "data_parallel": ("method=data_parallel", "checkpoint.every_seconds=0"),  # its best: it saves without pause
}


def injection(run, rng):
    """Kills an island that holds an active slot. All the hosts of a data-parallel run always do."""
    rounds = events(run.directory, "round")
    activated = {f"--name={name}" for name in (rounds[-1]["islands"] if rounds else ["island-0"])}
    while not (candidates := [each for each in run.processes() if activated & set(" ".join(each.cmdline()).split())]):
        time.sleep(0.05)
    rng.choice(candidates).kill()


def kept(directory):
    """When work was merged, or stepped and never rolled back; and its seconds, summed over islands."""
    if rounds := events(directory, "round"):
        return [(round["time"], sum(round["kept_seconds"])) for round in rounds]
    return [
        (step["time"], ISLANDS * step["seconds"]) for step in {s["step"]: s for s in events(directory, "step")}.values()
    ]


def measure(scratch):
    for number, (name, overrides) in enumerate(RUNS.items()):
        rng, directory = random.Random(0), scratch / str(number)
        moments = sorted(SECONDS * (window + rng.random()) for window in range(WINDOWS) for _ in range(KILLS))
        with Background.train(directory, *PACED, "train.steps=1500", "failure.max_restarts=99", *overrides) as run:
            began = run.until("step", step=30)["time"]
            for position in moments:
                time.sleep(max(0, began + position - time.time()))
                injection(run, rng)
            time.sleep(max(0, (end := began + WINDOWS * SECONDS) - time.time()))
            run.until("step", after=end)
            assert diloco("stop", directory).returncode == 0
        work, starts = kept(directory), [began + window * SECONDS for window in range(WINDOWS)]
        shares = [sum(s for at, s in work if start < at <= start + SECONDS) / ISLANDS / SECONDS for start in starts]
        overall = summary(directory)["goodput"]
        yield f"{name}: {spread(shares, '.1%')} in windows of {SECONDS} s; {overall:.1%} in its summary"
