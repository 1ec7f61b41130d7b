"""SIGKILL for every process at a random moment, then `diloco resume`. Two small paced islands, saving without pause."""

import random
import time

from support.command import QUICK, Background, diloco, events, summary, train

JOB = *QUICK, "train.steps=120", "train.min_step_seconds=0.03", "checkpoint.every_seconds=0"
TRIALS = 20


def measure(scratch):
    rng = random.Random(0)
    undisturbed = train(scratch / "undisturbed", *JOB, "method=streaming")
    finished = same = mid_save = from_checkpoint = 0
    for trial in range(TRIALS):
        with Background.train(scratch / f"trial-{trial}", *JOB, "method=streaming") as run:
            run.until("step", step=rng.randint(1, 120))
            time.sleep(rng.uniform(0, 0.1))
        mid_save += any(not (each / "manifest.json").exists() for each in run.directory.glob("checkpoints/*"))
        result = diloco("resume", run.directory)
        finished += result.returncode == 0 and summary(run.directory)["state"] == "finished"
        same += summary(run.directory)["model_hash"] == undisturbed["model_hash"]
        from_checkpoint += events(run.directory, "training_began")[-1]["source"] != "seed"
    yield (
        f"{TRIALS} kills, {mid_save} during a save; {finished} finished, {from_checkpoint} of them from a checkpoint; "
        f"{same} with the undisturbed run's model_hash"
    )
