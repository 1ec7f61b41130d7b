"""Stops a run, on any platform."""

import shlex
import time
from collections.abc import Callable, Iterable
from typing import Any

from diloco_cli.errors import DilocoError, StorageError
from diloco_cli.launch.cluster import scheduler_of
from diloco_cli.launch.cluster.scheduler import JobStatus, NoAnswer, declared_roles
from diloco_cli.launch.local.syncer_processes import is_held
from diloco_cli.launch.status import is_live
from diloco_cli.protocol.actions import Stop
from diloco_cli.report.sentences import conclusion
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import SYNCER
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.history.digest import read_progress
from diloco_cli.store.history.summary import end_without_syncer
from diloco_cli.store.leader_lease import LeaderLeases

_REQUEST = Stop("stopped", "by `diloco stop`")


def stop(run: RunDirectory, spec: RunSpec) -> dict[str, Any] | None:
    """Has the run save and end, and removes whatever it has in a cluster.

    Returns the run's summary, or None if it was not running. If a cluster or the run's storage does not answer, it does
    all that it can without them, and then raises an error that names what may be left.
    """
    try:
        was_live = _have_it_save(run, spec)
    except StorageError as error:
        if spec.is_on_this_machine:
            raise
        raise _stop_without_storage(run, spec, error) from None

    problems = []
    try:
        if spec.is_submitted:
            scheduler_of(spec).withdraw()
    except NoAnswer as error:
        problems += [str(error), _still_billed(error.out_of_reach)]
    except DilocoError as error:
        problems += [str(error), _still_billed(role.name for role in declared_roles(spec))]

    summary = None
    try:
        summary = _final_summary(run, spec) if was_live else None
    except DilocoError as error:
        if not problems:
            raise
        problems.insert(0, str(error))
    if problems:
        raise _unfinished(run, spec, [conclusion(summary), *problems] if summary else problems)
    return summary


def remind_of_idle_machines(spec: RunSpec) -> None:
    """Names the machines that go on costing money after the run has ended."""
    for line in _idle_machine_lines(spec):
        print(line)


def _idle_machine_lines(spec: RunSpec) -> list[str]:
    try:
        machines = scheduler_of(spec).idle_machines() if spec.is_submitted else []
    except StorageError:  # only the run's directory knows the machines that have joined
        machines = sorted({machine for pool in spec.pools.values() for machine in pool.machines})
    return [f"Rented machines are still billed until you give them back: {', '.join(machines)}."] if machines else []


def _have_it_save(run: RunDirectory, spec: RunSpec) -> bool:
    """Asks a live run to save and end, and waits until it has, or cannot. Returns whether it was live."""
    # The lease comes first, since a scheduler that is down may take minutes to show it.
    if not (is_live(run, spec, scheduled={}) or _may_be_live(run, spec)):
        return False
    run.request_stop(_REQUEST)
    _wait_while(_saving_check(run, spec), run, spec)
    return True


def _may_be_live(run: RunDirectory, spec: RunSpec) -> bool:
    """Returns whether the run is live, or may be so in a cluster that does not answer."""
    try:
        return is_live(run, spec)
    except NoAnswer:
        return True


def _final_summary(run: RunDirectory, spec: RunSpec) -> dict[str, Any]:
    """Returns the summary of a run that was asked to stop, and first ends one on a cluster that had no syncer."""
    if not (run.read_summary() or spec.is_on_this_machine):
        end_without_syncer(run, spec, _REQUEST)
    summary = run.read_summary()
    if summary is None:
        raise DilocoError("The run was interrupted before it could save. Its newest checkpoint stands.")
    return summary


def _stop_without_storage(run: RunDirectory, spec: RunSpec, cause: StorageError) -> DilocoError:
    """Ends the islands, which cost the most, and returns the error that says what is left.

    The syncer is left running, since it has the only whole copy of what was learnt after the last checkpoint. So is the
    one runtime of a method without a syncer.
    """
    lines = [f"{cause}."]
    try:
        run.request_stop(_REQUEST)
        lines.append("The run was asked to save and stop, but cannot be seen to do so.")
    except StorageError:
        lines.append("The run could not be asked to save and stop.")
    if not (spec.is_submitted and spec.platform.restarts_processes):
        return _unfinished(run, spec, lines)

    scheduler = scheduler_of(spec)
    out_of_reach = []
    try:
        statuses = scheduler.report()
    except NoAnswer as error:
        lines.append(str(error))
        statuses = error.statuses
        out_of_reach = error.out_of_reach
    except StorageError:
        statuses = {role.name: JobStatus(is_active=True, reason=None) for role in declared_roles(spec)}

    active = [name for name, job in statuses.items() if job.is_active]
    holding_the_model = (SYNCER, *spec.shards) if spec.method.has_syncer else active
    ended = []
    for name in active:
        if name not in holding_the_model and name not in out_of_reach:
            try:
                scheduler.withdraw_island(name)
                ended.append(name)
            except DilocoError as error:
                lines.append(str(error))
    if ended:
        lines.append(f"Ended {', '.join(ended)}. The syncer is kept, since it holds the model that is not yet saved.")
    left = [name for name in active if name not in ended]
    if left:
        lines.append(_still_billed(left))
    return _unfinished(run, spec, lines)


def _still_billed(roles: Iterable[str]) -> str:
    return f"These may still be running, and billed: {', '.join(roles)}."


def _unfinished(run: RunDirectory, spec: RunSpec, lines: list[str]) -> DilocoError:
    """Returns the error of a stop that has left something undone."""
    again = f"To try again: diloco stop {shlex.quote(str(run.path))}"
    return DilocoError("\n".join([*dict.fromkeys(lines), *_idle_machine_lines(spec), again]))


def _saving_check(run: RunDirectory, spec: RunSpec) -> Callable[[], bool]:
    """Returns a function that says whether the run may yet save, and so is worth waiting for.

    A run that is still queued has nothing to save. One that has begun gets `failure.outage_seconds` to find a syncer.
    """
    if spec.is_on_this_machine:
        return lambda: is_live(run, spec)
    progress = read_progress(run, spec)
    leases = LeaderLeases(run.leases)
    has_begun = progress.began > progress.launched
    give_up_at = time.monotonic() + spec.failure.outage_seconds

    def may_yet_save() -> bool:
        if is_held(leases):
            return True
        if not has_begun or time.monotonic() >= give_up_at:
            return False
        return not run.read_summary() and _may_be_live(run, spec)

    return may_yet_save


def _wait_while(condition: Callable[[], bool], run: RunDirectory, spec: RunSpec) -> None:
    """Waits until the condition is false, and raises if that takes longer than a run should need to stop."""
    timeout = spec.failure.outage_seconds + spec.failure.progress_seconds
    deadline = time.monotonic() + timeout
    while condition():
        if time.monotonic() >= deadline:
            raise _unfinished(run, spec, [f"The run has not stopped after {timeout:g} s. The request stands."])
        time.sleep(0.1 if spec.is_on_this_machine else 1)
