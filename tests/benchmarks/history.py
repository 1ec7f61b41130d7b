"""What `status`, `metrics`, `resume` and a new syncer take with ten million events, and with almost none."""

import json
import os
import re
import signal
import statistics
import time
import timeit
import urllib.request

import psutil

from diloco_cli.store.history.digest import EVENTS_PER_DIGEST
from diloco_cli.store.history.events import EventWriter
from support.command import ENDLESS, Background, diloco, events, eventually

EVENTS = 10_000_000
JOB = *ENDLESS, "failure.claim_seconds=3", "wandb.mode=offline"


def lengthen(run):
    """Repeats its own steps and rounds into the live run, whose supervisor and W&B thread follow as they always do."""
    sample = [(each.pop("event"), each) for each in events(run.directory) if each["event"] in ("step", "round")][-100:]
    sample = [(kind, {key: value for key, value in fields.items() if key != "time"}) for kind, fields in sample]
    with EventWriter(run.directory / "events", "earlier") as writer:
        for _ in range(EVENTS // len(sample)):
            writer.record_all(sample)


def is_digested(directory):
    total = sum(file.stat().st_size for file in (directory / "events").iterdir())
    digests = [json.loads(file.read_text()) for file in (directory / "digests").glob("*.json")]
    return len(digests) == 2 and all(
        total - sum(each["offsets"].values()) < 500 * EVENTS_PER_DIGEST for each in digests
    )


def median_seconds(action):
    return statistics.median(timeit.repeat(action, number=1, repeat=3))


def scrape_seconds(directory):
    with Background(directory, "metrics", directory, "--port=0") as metrics:
        url = eventually(lambda: re.search(r"http://\S+", metrics.output), "the metrics")[0]
        return median_seconds(lambda: urllib.request.urlopen(url).read())


def figures(directory):
    began = time.time()
    with Background(directory, "resume", directory) as run:
        run.skip_history()
        resumed = run.until("training_began", after=began)["time"] - began
        os.kill(run.pid("syncer"), signal.SIGKILL)
        killed = time.time()
        replaced = run.until("training_began", after=killed)["time"] - killed
        run.until("checkpoint", after=run.until("wandb", after=killed)["time"] + 3)
        memory = psutil.Process(run.pid("syncer")).memory_info().rss
        scrape = scrape_seconds(directory)
        assert diloco("stop", directory).returncode == run.wait() == 0
    status = median_seconds(lambda: diloco("status", directory).check_returncode())
    once = median_seconds(lambda: diloco("metrics", directory, "--once").check_returncode())
    return (
        f"status {status:.2f} s, a scrape {scrape:.3f} s, metrics --once {once:.2f} s, resume {resumed:.1f} s, "
        f"new syncer {replaced:.1f} s in {memory / 1e6:.0f} MB"
    )


def measure(scratch):
    for is_long in False, True:
        with Background.train(scratch / str(is_long), *JOB, "checkpoint.every_seconds=2") as run:
            run.until("step", step=50)
            if is_long:
                lengthen(run)
                eventually(lambda: is_digested(run.directory), "the digests")
            assert diloco("stop", run.directory).returncode == run.wait() == 0
        yield f"{EVENTS * is_long:,} more events: {figures(run.directory)}"
