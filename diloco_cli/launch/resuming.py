"""Continues a run from its newest checkpoint, on any platform."""

import contextlib

from diloco_cli.errors import InputError
from diloco_cli.launch import lifeline
from diloco_cli.launch.prepare import exclusively, reopen
from diloco_cli.launch.status import is_live
from diloco_cli.launch.supervisor import supervise
from diloco_cli.report.sentences import count
from diloco_cli.spec.platforms import Local
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.checkpoints import Checkpoints
from diloco_cli.store.claims import Claims
from diloco_cli.store.directory import RunDirectory


def resume(directory: RunDirectory, before: RunSpec, spec: RunSpec, keep_tokens: bool = False) -> int:
    """`before` is the stored spec, and `spec` the one to go on with. Returns the exit code."""
    is_local = isinstance(spec.platform, Local)
    with exclusively(directory) if is_local or isinstance(before.platform, Local) else contextlib.nullcontext():
        if not isinstance(before.platform, Local) and not directory.read_summary() and is_live(directory, before):
            raise InputError(
                f"The run in {directory.path} is live. `diloco stop` ends it, and `diloco join` adds to it."
            )
        directory.withdraw_stop()  # at once: from here on the run looks live, and a new request must stand
        # The children of a supervisor that was killed get some time to save.
        Claims(directory.claims).wait_for_lapse(lifeline.GRACE_SECONDS)
        newest = next(reversed(Checkpoints(directory.checkpoints).complete().items()), None)
        used = newest[1].memory.tokens if newest else 0
        if _has_finished(directory, before, spec, used):
            print(f"The run in {directory.path} has finished. To train on, raise train.tokens.")
            return 0
        origin = f"checkpoint {newest[0]}, at {count(used)} tokens" if newest else "the start: it has no checkpoint"
        if not is_local:
            from diloco_cli.launch.clusters.submission import relaunch  # slow to import

            print(f"Resuming from {origin}.")
            return relaunch(directory, before, spec, used, keep_tokens)
        spec, introduction = reopen(directory, spec, keep_tokens)
        return supervise(directory, spec, [*introduction, f"Resuming from {origin}."])


def _has_finished(directory: RunDirectory, before: RunSpec, spec: RunSpec, used: int) -> bool:
    summary, reached = directory.read_summary(), max(used, before.budget)
    if not (summary and summary["state"] == "finished" and spec.budget <= reached):
        return False
    if spec != before:
        raise InputError(f"The run has finished. To train on, set train.tokens above {reached}.")
    return True
