"""SIGKILL of a shard and of the coordinator, with 3 shards, and 4 islands paced at 0.1 s. Medians of three."""

import os
import signal
import time

from benchmarks.faults import PACED, REPEATS, survivors_fared, training
from benchmarks.figures import spread
from support.command import Background, events, status


def measure(scratch):
    with Background.train(scratch / "run", *PACED, "topology.syncer_shards=3") as run:
        run.until("checkpoint")
        for victim in "a shard", "the coordinator":
            delays, pauses = [], []
            for repeat in range(REPEATS):
                islands, syncer = training(run), status(run)["syncer"]
                time.sleep(5)
                injected = time.time()
                os.kill(syncer["shards"][repeat]["pid"] if victim == "a shard" else syncer["pid"], signal.SIGKILL)
                began = run.until("training_began", after=injected)
                delays.append(run.until("round", after=began["time"])["time"] - injected)
                time.sleep(2)
                pauses.append(survivors_fared(run, islands, injected)[1])
            yield f"{victim}: rounds resume after {spread(delays, '.1f')} s; longest pause {spread(pauses, '.2f')} s"
        assert len(events(run.directory, "island_started")) == 4
