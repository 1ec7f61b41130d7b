"""Starts or resumes a run, on any platform."""

import contextlib
import functools
import shlex
from collections.abc import Callable, Collection

from diloco_cli import clock
from diloco_cli.algorithm.lr_schedule import continued, in_force, learning_rates
from diloco_cli.errors import InputError, refuse
from diloco_cli.launch.cluster import scheduler_of
from diloco_cli.launch.local.supervisor import supervise
from diloco_cli.launch.local.syncer_processes import is_held
from diloco_cli.launch.preparation.opening import Creator, prepare, reopen
from diloco_cli.launch.status import already_live, exclusively, is_live
from diloco_cli.plan.budget import with_epoch_measured
from diloco_cli.spec.keys import Fact
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.checkpointing.checkpoints import Checkpoints
from diloco_cli.store.checkpointing.recovery import Recovery
from diloco_cli.store.checkpointing.verification import choose, damage_to_anything, damage_to_training
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.location import is_url
from diloco_cli.store.history.caps import reached_cap
from diloco_cli.store.history.digest import read_progress
from diloco_cli.store.leader_lease import LeaderLeases
from diloco_cli.store.personal import environment, trust
from diloco_cli.wording import count
from diloco_cli.worker import parent_watch
from diloco_cli.worker.devices import cannot_start, start_single_device
from diloco_cli.worker.fork_server import start_fork_server


def obstacles(spec: RunSpec) -> list[str]:
    """Returns the reasons why a sound spec cannot be started from this machine."""
    if spec.dry_run or not spec.is_submitted:
        return []
    return cannot_start(spec) if spec.is_on_this_machine else scheduler_of(spec).problems()


def start(spec: RunSpec, create: Creator = prepare) -> int:
    """Starts a new run, and returns the exit code. A local run is seen through to its end."""
    # The imports below are slow, and a bad config should be refused without waiting for them.
    if spec.dry_run:
        from diloco_cli.launch.dry_run import dry_run

        return dry_run(spec)
    if not spec.is_on_this_machine:
        from diloco_cli.launch.cluster.submission import launch

        return launch(spec, create)
    see_through = _runner(spec)
    directory, spec, introduction = create(spec)
    with exclusively(directory):
        return see_through(directory.pinned(), spec, introduction)


def _runner(spec: RunSpec) -> Callable[[RunDirectory, RunSpec, list[str]], int]:
    """Returns the function that sees a local run through. It starts what it can at once, while the run is prepared."""
    if not spec.platform.is_virtual:
        start_fork_server()
        return supervise
    from diloco_cli.virtual.run import train_virtually  # slow to import

    start_single_device(spec)
    return train_virtually


def resume(
    directory: RunDirectory,
    before: RunSpec,
    spec: RunSpec,
    keep_tokens: bool = False,
    named: Collection[str] = (),
    checkpoint: str | None = None,
) -> int:
    """Goes on with a run from `checkpoint`, or else from its newest one, and returns the exit code.

    `before` is the stored spec, and `spec` has the overrides of the keys that are `named`.
    """
    is_local = spec.is_on_this_machine
    spec = with_epoch_measured(spec)
    needs_lock = is_local or before.is_on_this_machine
    with exclusively(directory) if needs_lock else contextlib.nullcontext():
        _take_over(directory, before)

        checkpoints = Checkpoints(directory.checkpoints)
        remedy = f"diloco resume {shlex.quote(str(directory.path))} --checkpoint"
        chosen = choose(checkpoints, checkpoint, remedy, damage_to_anything, damage_to_training)
        used_tokens = chosen.manifest.state.tokens if chosen and chosen.manifest else 0
        is_going_back = chosen is not None and (chosen.set_aside or chosen.name != checkpoints.newest())
        if not is_going_back and _has_finished(directory, before, spec, used_tokens):
            print(f"The run in {directory.path} has finished. To train on, raise train.tokens.")
            return 0

        refuse([*_spent_caps(directory, spec), *environment.missing_url(spec)])

        origin = "the start: it has no checkpoint"
        if chosen:
            origin = f"checkpoint {chosen.name}, at {count(used_tokens)} tokens"
        commit = functools.partial(_commit_resume, directory, checkpoints, checkpoint)
        spec = with_rate_continued(directory, before, spec, used_tokens, named)
        if not is_local:
            from diloco_cli.launch.cluster.submission import relaunch  # slow to import

            print(f"Resuming from {origin}.")
            return relaunch(directory, before, spec, used_tokens, keep_tokens, commit)
        see_through = _runner(spec)
        spec, introduction = reopen(directory, spec, keep_tokens, commit)
        return see_through(directory.pinned(), spec, [*introduction, f"Resuming from {origin}."])


def _take_over(directory: RunDirectory, before: RunSpec) -> None:
    """Makes sure that the run's last launch is over, and moves this process's clock up to the run's time."""
    may_be_elsewhere = not before.is_on_this_machine or is_url(str(directory.path))
    if may_be_elsewhere and not directory.read_summary() and _is_live_elsewhere(directory, before):
        raise already_live(directory.path)
    directory.withdraw_stop()  # at once: from here on the run looks live, and a new request must stand
    _outlast_last_syncer(directory)
    clock.catch_up(read_progress(directory, before).latest)


def _is_live_elsewhere(directory: RunDirectory, before: RunSpec) -> bool:
    """Returns whether the run is live, for a process that may itself hold its supervisor's lock."""
    return is_held(LeaderLeases(directory.leases)) if before.is_on_this_machine else is_live(directory, before)


def _spent_caps(directory: RunDirectory, spec: RunSpec) -> list[str]:
    """Returns a problem if the run would stop again as soon as it had started."""
    progress = read_progress(directory, spec)
    spent = progress.meter.reading(progress.latest)
    reason = reached_cap(spec, spent)
    if not reason:
        return []
    cost = "" if spent.cost is None else f" and cost {spent.cost:,.2f}"
    return [f"The run has lasted {spent.hours:.3g} hours{cost}, so {reason}. Resume it with a higher cap, or null."]


def _commit_resume(directory: RunDirectory, checkpoints: Checkpoints, named_checkpoint: str | None) -> None:
    """Makes the changes to the run's directory that have to wait until nothing can refuse the resume any more."""
    Recovery(directory).renew_budgets()
    directory.leaves.remove()
    directory.unposted_alerts.remove()
    newest = checkpoints.newest()
    if newest and (directory.read_summary() or {}).get("state") == "finished":
        checkpoints.keep_as_final(newest)
    if named_checkpoint:
        set_aside = checkpoints.go_back_to(named_checkpoint, f"the run went back to {named_checkpoint}")
        if set_aside:
            print(f"Set aside, and not deleted: {', '.join(set_aside)}.")


def with_rate_continued(
    directory: RunDirectory, before: RunSpec, wanted: RunSpec, used_tokens: int, named: Collection[str]
) -> RunSpec:
    """Returns the `wanted` spec, with a learning rate that goes on from where the run's earlier specs left it."""
    history = [*directory.read_earlier_settings(), before]
    # An earlier spec's schedule may be a plug-in, which is about to be called.
    trust.require(trust.imported_code(in_force(history, used_tokens).model_dump(mode="json")), directory.path)
    spec = continued(history, wanted, used_tokens, named)
    if spec.optimizer.continuation:
        rate = learning_rates(spec)(min(1.0, used_tokens / spec.budget))
        print(f"The learning rate goes on from {rate:.3g}. To raise it, set optimizer.lr.")
    return spec


def _outlast_last_syncer(directory: RunDirectory) -> None:
    """Waits until the last syncer's leader lease has lapsed, and ends it, so that the next syncer need not wait.

    The children of a supervisor that was killed get some time to save.
    """
    leases = LeaderLeases(directory.leases)
    lease = leases.current()
    if lease and leases.may_be_live(lease):
        print(f"Waiting {lease.seconds:.0f} s, to be sure that the syncer of epoch {lease.epoch} is gone.", flush=True)
    lease = leases.wait_for_lapse(parent_watch.GRACE_SECONDS)
    if lease:
        clock.catch_up(lease.renewed)
        if lease.seconds:
            leases.expire(lease)


def _has_finished(directory: RunDirectory, before: RunSpec, spec: RunSpec, used_tokens: int) -> bool:
    """Returns whether the run has finished and `spec` gives it no more to do. It then refuses any other override."""
    summary = directory.read_summary()
    reached = max(used_tokens, before.budget)
    has_finished = summary and summary["state"] == "finished"
    if not has_finished or spec.budget > reached:
        return False
    if spec.flattened(Fact.SAME_POINT) != before.flattened(Fact.SAME_POINT):
        raise InputError(f"The run has finished. To train on, set train.tokens above {reached}.")
    return True
