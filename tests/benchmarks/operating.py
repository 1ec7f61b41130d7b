"""What `leave`, a cap and a webhook that hangs cost a run whose steps are padded to 0.1 s."""

import itertools
import statistics
import time

from support.command import ENDLESS, Background, diloco, events, summary
from support.webhook import Endpoint

CAP_SECONDS = 45
JOB = *ENDLESS, "topology.count=3", "train.min_step_seconds=0.1", f"train.max_hours={CAP_SECONDS / 3600}"


def gaps(directory, start, end):
    times = [step["time"] for step in events(directory, "step") if step["island"] == "island-0"]
    return [after - before for before, after in itertools.pairwise(times) if start <= after <= end]


def measure(scratch):
    with Background.train(scratch / "run", *JOB) as run:
        calm = run.until("step", step=20)["time"]
        run.until("step", step=120)
        asked = time.time()
        diloco("leave", run.directory, "island-2").check_returncode()
        left = time.time()
        assert run.wait() == 0
    leaving, gone = (events(run.directory, kind)[0]["time"] for kind in ("island_leaving", "island_left"))
    yield f"leave: {gone - leaving:.2f} s in the syncer, {left - asked:.2f} s for the command; a cycle is 0.6 s"
    usual, meanwhile = gaps(run.directory, calm, asked), gaps(run.directory, leaving, gone + 1)
    yield f"another island's longest step: {max(meanwhile):.3f} s meanwhile, {max(usual):.3f} s before"
    last_step = max(step["time"] for step in events(run.directory, "step"))
    reached = events(run.directory, "launched")[0]["time"] + CAP_SECONDS
    over = 3600 * summary(run.directory)["hours"] - CAP_SECONDS
    yield f"cap: the last step ends {last_step - reached:.2f} s after it, and the saved run {over:.2f} s after it"

    with Endpoint(None) as endpoint:
        alerts = f"alerts.url={endpoint.url}", "wandb.alert_seconds=0.01"  # so that there is always one to post
        with Background.train(scratch / "alerts", *JOB, *alerts) as run:
            start, end = (run.until("step", step=step)["time"] for step in (20, 120))
    ratio = statistics.fmean(gaps(run.directory, start, end)) / statistics.fmean(usual)
    yield f"a step with a webhook that hangs, over one without: {ratio:.3f}"
