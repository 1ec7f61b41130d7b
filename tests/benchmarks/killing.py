"""A run of real processes in which an island is killed once."""

import os
import signal

from support.command import Background, events, summary


def trained_with_a_kill(directory, after_steps, *job):
    """Returns the summary of the run, once it has recovered and finished."""
    with Background.train(directory, *job, "wandb.mode=disabled") as run:
        for step in range(1, after_steps + 1):
            run.until("step", island="island-1", step=step)
        os.kill(run.pid("island-1"), signal.SIGKILL)
        assert run.process.wait() == 0, run.output
    assert events(directory, "recovery")
    return summary(directory)
