"""Several faults at once, one after the other in a single run, which must then finish."""

import contextlib
import os
import signal
import subprocess
import time

import pytest

from support.command import Background, events, merged_again, summary

ISLANDS = "island-0", "island-1"


def kill(run, *names):
    for name in names:
        os.kill(run.pid(name), signal.SIGKILL)
    return time.time()


def kills(run):
    run.until("checkpoint")
    run.until("training_began", after=kill(run, "syncer", "island-1"))
    merged_again(run, *ISLANDS)
    run.until("syncer_started", after=kill(run, "syncer"))
    run.until("training_began", after=kill(run, "syncer"))
    merged_again(run, *ISLANDS)
    killed = kill(run, *ISLANDS)
    for name in ISLANDS:
        run.until("island_joined", island=name, after=killed)
    merged_again(run, *ISLANDS)


def sleep_of_the_machine(run, seconds):
    merged_again(run, *ISLANDS)
    for process in (frozen := run.processes()):
        process.suspend()
    time.sleep(seconds)  # the fault itself
    woke = time.time()
    for process in frozen:
        process.resume()
    run.until("checkpoint", after=merged_again(run, *ISLANDS)["time"])
    return [each for each in run.seen if each["time"] > woke and each["event"] in ("island_lost", "process_exited")]


def full_disk(run, disk, seconds):
    merged_again(run, *ISLANDS)
    with contextlib.suppress(OSError), (disk / "filler").open("wb", buffering=0) as filler:
        until = time.monotonic() + seconds
        while time.monotonic() < until:  # also takes what pruning frees
            with contextlib.suppress(OSError):
                while True:
                    filler.write(bytes(2**16))
            time.sleep(0.05)
    (disk / "filler").unlink()
    run.until("checkpoint", after=merged_again(run, *ISLANDS)["time"])


@contextlib.contextmanager
def small_disk(folder):
    """Mounted in a namespace of its own, which ends with its holder. Gives the path to it, and a command's prefix."""
    folder.mkdir()
    command = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=100m none "$0" && echo && cat', folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("it cannot mount a disk")
        yield folder.parent / f"/proc/{holder.pid}/root{folder}", ("nsenter", f"--target={holder.pid}", "--mount")


def finish(run, prefix=(), directory=None):
    """Raises the budget no further than it must, so that the run ends by itself."""
    assert run.process.poll() is None, run.output
    run.process.terminate()
    assert run.wait() == 143, run.output
    budget = f"train.tokens={summary(run.directory)['tokens'] + 3000}"
    with Background(run.directory, "resume", directory or run.directory, budget, prefix=prefix) as resumed:
        assert resumed.wait() == 0, resumed.output
    return summary(run.directory)


def survive(folder, overrides, sleep_seconds, full_seconds):
    """Returns the summary, and what was lost or restarted because of the sleep."""
    with small_disk(folder / "disk") as (disk, prefix):
        (seen := folder / "run").symlink_to(disk / "run")
        arguments = "train", f"run.dir={folder}/disk/run", *overrides, "train.steps=1000000"
        with Background(seen, *arguments, prefix=prefix) as run:
            kills(run)
            after_sleep, syncer = sleep_of_the_machine(run, sleep_seconds), run.pid("syncer")
            full_disk(run, disk, full_seconds)
            assert (run.pid("syncer"), "No space left on device" in run.output) == (syncer, True)
            result = finish(run, prefix, folder / "disk/run")
        assert not events(seen, "anchor_mismatch")
        assert "Traceback" not in run.output
        return result, after_sleep
