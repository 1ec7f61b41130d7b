"""The last things that are written to a run."""

import contextlib
from typing import Any

from diloco_cli import clock
from diloco_cli.errors import StorageError
from diloco_cli.protocol.actions import Stop
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.checkpointing.checkpoints import Checkpoints
from diloco_cli.store.checkpointing.recovery import Recovery
from diloco_cli.store.directory import RunDirectory, remove_token_copies
from diloco_cli.store.history.digest import RunFollower, read_progress
from diloco_cli.store.history.events import EventWriter
from diloco_cli.store.history.progress import Progress
from diloco_cli.store.history.timeline import Timeline
from diloco_cli.store.leader_lease import Leadership


def end_run(run: RunDirectory, spec: RunSpec, events: EventWriter, stop: Stop, **fields: Any) -> None:
    """Records the end of the run, and writes its summary. The field `tokens` is the syncer's final count, if any."""
    if stop.good_tokens is not None:
        Recovery(run, events.record).set_aside_after(stop.good_tokens)
    events.flush()

    follower = RunFollower(run, spec)
    kept_tokens = fields.get("tokens", follower.progress.tokens)
    repeated_tokens = _repeated_tokens(spec, follower.progress, kept_tokens)
    events.record("run_end", state=stop.state, reason=stop.reason, repeated_tokens=repeated_tokens, **fields)
    events.flush()

    follower.catch_up()
    write_summary(run, spec, follower.timeline)


def _repeated_tokens(spec: RunSpec, progress: Progress, kept_tokens: int) -> int:
    """Returns the tokens that were trained on again, after a fault or to fill the last batches of a whole pass."""
    after_faults = max(0, progress.tokens + progress.repeated_tokens - kept_tokens)
    ends_with_a_pass = spec.data.epoch_tokens and progress.budget % spec.data.epoch_tokens == 0
    to_fill_batches = max(0, kept_tokens - progress.budget) if ends_with_a_pass else 0
    return after_faults + to_fill_batches


def write_summary(run: RunDirectory, spec: RunSpec, timeline: Timeline) -> None:
    """Writes the summary, and removes what an ended run no longer needs.

    The summary also tells any process that starts later to exit.
    """
    run.write_summary(timeline.summary())
    with contextlib.suppress(StorageError):
        run.anchors.remove()
        remove_token_copies(run.data)
    with contextlib.suppress(StorageError):
        if Checkpoints(run.checkpoints).last_good() and not spec.keeps_initial_model:
            run.initial_model.remove()


def end_without_syncer(run: RunDirectory, spec: RunSpec, stop: Stop) -> None:
    """Ends a run that has no syncer. It takes the leader lease to do so, and so raises if one is there after all."""
    with Leadership.of(run, spec.failure):
        if not run.read_summary():
            clock.catch_up(read_progress(run, spec).latest)
            with EventWriter(run.events, "supervisor") as events:
                end_run(run, spec, events, stop)
