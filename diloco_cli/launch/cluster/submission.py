"""Hands a run to its scheduler: checks it, says what it will cost, asks, prepares it and submits it."""

import contextlib
import dataclasses
import shlex
from collections.abc import Callable, Sequence

from diloco_cli.errors import DilocoError, InputError, StorageError, collecting, refuse
from diloco_cli.launch.cluster import scheduler_of
from diloco_cli.launch.cluster.scheduler import Role, declared_roles
from diloco_cli.launch.following import follow, has_failed
from diloco_cli.launch.preparation.opening import Creator, reopen
from diloco_cli.launch.preparation.resolving import placed
from diloco_cli.launch.roster import name_joiners, record_launch
from diloco_cli.launch.status import already_live
from diloco_cli.launch.stopping import remind_of_idle_machines, stop
from diloco_cli.plan.memory import SYNCER_PROCESS_BYTES
from diloco_cli.plan.planner import Planner
from diloco_cli.plan.schema import Plan
from diloco_cli.report import sentences, wandb_account
from diloco_cli.spec.platforms import UNSET, Scheduled
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import SYNCER
from diloco_cli.store.directory import RunDirectory, unused_path
from diloco_cli.store.files.location import Location, is_url
from diloco_cli.store.history.events import EventWriter
from diloco_cli.store.paths import location_of
from diloco_cli.store.personal import environment, submitted


def launch(spec: RunSpec, create: Creator) -> int:
    """Prepares a new run and hands it to its scheduler, and returns the exit code.

    If handing it over fails, all that was written to the run's directory is removed again.
    """
    if not spec.is_submitted and _is_draft(spec):
        return _write_draft(spec)
    run = scheduler_of(spec).directory()
    run.check_unused()
    spec = scheduler_of(spec).with_links_measured()
    spec = _with_tracking_settled(placed(spec, run.path))
    entries_before = run.path.entries()
    plan = _approved_plan(spec, used_tokens=spec.run.parent.tokens if spec.run.parent else 0)
    _, spec, introduction = create(spec)
    try:
        _hand_over(run, spec, plan, introduction)
    except (DilocoError, KeyboardInterrupt):
        with contextlib.suppress(StorageError):
            for name in run.path.entries().keys() - entries_before.keys():
                (run.path / name).remove()
        raise
    return _see_through(run, spec)


def relaunch(
    run: RunDirectory, stored: RunSpec, spec: RunSpec, used_tokens: int, keep_tokens: bool, commit: Callable[[], None]
) -> int:
    """Hands a run that is resumed to its scheduler, in place of its last launch, and returns the exit code."""
    spec = _with_tracking_settled(placed(spec, run.path))
    if spec.is_submitted:
        with collecting() as problems:
            problems += environment.missing_values(spec)
            problems += scheduler_of(spec).problems()
            problems += (f"{key} has no value." for key, value in spec.flattened().items() if value == UNSET)
    plan = _approved_plan(spec, used_tokens)
    if stored.is_submitted:
        scheduler_of(stored).withdraw()
    spec, introduction = reopen(run, spec, keep_tokens, commit)
    _hand_over(run, spec, plan, introduction)
    return _see_through(run, spec)


def add_islands(run: RunDirectory, specs: Sequence[RunSpec]) -> int:
    """Submits one more island for each spec, which is the run's with that island's own settings. Returns 0."""
    refuse(problem for spec in specs for problem in environment.missing_values(spec))
    refuse(problem for spec in specs for problem in scheduler_of(spec).problems_of_joining())
    for spec, name in zip(specs, name_joiners(run, specs), strict=True):
        _send(run, spec, [Role(spec, spec.joiner(name))])
        print(f"Added {name} to {run.path}.")
    return 0


def _approved_plan(spec: RunSpec, used_tokens: int) -> Plan:
    """Returns the run's plan. Before a submission, it also says what is left to pay, and asks for consent.

    It refuses to submit a run that is live, or that does not fit.
    """
    plan = Planner(spec).plan()
    if not (isinstance(spec.platform, Scheduled) and spec.platform.submit):
        return plan
    if any(job.is_active for job in scheduler_of(spec).report().values()):
        raise already_live(spec.run.dir)
    # The plan holds a pool of CPUs against this machine's memory, and not a node's.
    fits = all(pool.fits or pool.accelerator.startswith("cpu") for pool in plan.pools)
    if spec.plan.must_fit and not fits:
        raise InputError(*plan.remedies, "To submit it all the same, set plan.must_fit=false.")

    share_left = max(0.0, 1 - used_tokens / plan.budget)
    for warning in plan.warnings:
        print(f"Warning: {warning}")
    price = f", and costs {share_left * plan.cost.total:,.2f} at your prices" if plan.cost else ""
    print(f"By the plan, this takes {sentences.cost(share_left * plan.seconds, share_left * plan.chip_hours)}{price}.")
    if spec.platform.confirm:
        _ask(f"Submit it to platform={spec.platform.name}?")
    return plan


def confirm_together(specs: Sequence[RunSpec]) -> None:
    """Asks one question for all the runs that other processes are going to submit."""
    asked = [spec for spec in specs if _asks_first(spec)]
    if asked:
        hours = sum(Planner(spec).plan().chip_hours for spec in asked)
        _ask(f"Runs to submit: {len(asked)}. By the plan, they take up to {hours:,.1f} chip-hours. Go ahead?")


def _asks_first(spec: RunSpec) -> bool:
    return isinstance(spec.platform, Scheduled) and spec.platform.confirm and spec.platform.submit and not spec.dry_run


def _ask(question: str) -> None:
    """Returns if the user answers yes, and else raises."""
    try:
        if input(f"{question} [y/N] ").strip().lower() in ("y", "yes"):
            return
    except EOFError:
        print()
    raise InputError("Nothing was submitted. In a script, set platform.confirm=false.")


def _with_tracking_settled(spec: RunSpec) -> RunSpec:
    """Returns the spec with the mode and the server of W&B filled in, if the run is in containers.

    A pod has neither this shell's settings of W&B, nor, beside a bucket, a disk that would outlast it.
    """
    if not (isinstance(spec.platform, Scheduled) and spec.platform.runs_in_containers):
        return spec
    mode = wandb_account.requested_mode(spec)
    if not mode:
        mode = "online" if wandb_account.api_key() else "offline"
    if mode == "offline" and is_url(spec.run.dir or ""):
        print("W&B is off: offline, its files would be lost with the pod. Log in to W&B to have the run logged.")
        mode = "disabled"
    # Without its server's address, a pod would send the key to W&B's public one.
    env = wandb_account.server_variables() if mode == "online" else {}
    return spec.with_values("wandb", mode=mode).with_values("platform", env=env | spec.platform.env)


def _roles(spec: RunSpec, plan: Plan) -> list[Role]:
    """Returns the run's roles, with the memory that the plan expects the syncer and its shards to need."""
    shard_bytes = plan.shards.bytes if plan.shards else 0
    # A syncer without separate shards holds the only one itself.
    planned_bytes = {SYNCER: SYNCER_PROCESS_BYTES if spec.shards else shard_bytes}
    planned_bytes |= dict.fromkeys(spec.shards, shard_bytes)
    return [dataclasses.replace(role, planned_bytes=planned_bytes.get(role.name, 0)) for role in declared_roles(spec)]


def _hand_over(run: RunDirectory, spec: RunSpec, plan: Plan, introduction: list[str]) -> None:
    """Records the launch, sends all roles to the scheduler, and tells the user what to do next."""
    print("\n".join(introduction))
    with EventWriter(run.events, "supervisor") as events:
        record_launch(spec, events)
    if spec.is_submitted:
        submitted.remember(run, spec)
    _send(run, spec, _roles(spec, plan))
    path = shlex.quote(str(run.path))
    if spec.is_submitted:
        print(f"To watch the run: diloco status --follow {path}")
    else:
        print(f"Nothing was submitted. To submit it: diloco resume {path} platform.submit=true")


def _see_through(run: RunDirectory, spec: RunSpec) -> int:
    """Follows the run to its end and cleans up, on a platform that does so, and returns the exit code.

    The run does not depend on this process.
    """
    if not (spec.platform.follows_run and spec.is_submitted):
        return 0
    try:
        report = follow(run, spec)
    except KeyboardInterrupt:
        print(f"The run goes on. To end it: diloco stop {shlex.quote(str(run.path))}")
        raise
    if report["state"] != "stopped":  # a stopped run is being cleaned up by `diloco stop`
        stop(run, spec)
    remind_of_idle_machines(spec)
    return 1 if has_failed(report) else 0


def _send(run: RunDirectory, spec: RunSpec, roles: list[Role]) -> None:
    """Submits the roles, if the spec says to, and writes their manifests.

    The manifests are written afterwards, when they have the syncer's address.
    """
    scheduler = scheduler_of(spec)
    if spec.is_submitted:
        scheduler.submit(roles)
    try:
        _write_manifests(run.manifests, scheduler.manifests(_without_values(roles)), says_so=not spec.is_submitted)
    except StorageError as error:
        if not spec.is_submitted:
            raise
        print(f"Warning: {error}.")


def _without_values(roles: list[Role]) -> list[Role]:
    """Returns the roles without the values of the user's variables: whoever can read a run can read its manifests."""
    return [dataclasses.replace(role, spec=environment.left_to_fill_in(role.spec)) for role in roles]


def _write_manifests(folder: Location, manifests: dict[str, str], says_so: bool) -> None:
    for name, content in manifests.items():
        (folder / name).write(content.encode())
    if says_so:
        unfinished = [name for name, content in manifests.items() if UNSET in content]
        print(f"Wrote {len(manifests)} manifests to {folder}.")
        if unfinished:
            print(f"{UNSET} marks what is left to fill in, in {', '.join(unfinished)}.")


def _is_draft(spec: RunSpec) -> bool:
    """Returns whether preparing the run's directory would need settings that are missing, or credentials."""
    places = [spec.run.dir, *getattr(spec.data, "paths", ()), spec.data.tokenizer, spec.init.source]
    is_unplaced = spec.platform.runs_in_containers and spec.run.dir is None
    return is_unplaced or any(place and (place == UNSET or is_url(place)) for place in places)


def _write_draft(spec: RunSpec) -> int:
    """Writes only the manifests, to a local folder, and returns the exit code."""
    folder = spec.run.dir if spec.run.dir and not is_url(spec.run.dir) else unused_path()
    run = RunDirectory(folder)
    run.check_unused()
    if spec.run.dir or not spec.platform.runs_in_containers:
        spec = placed(spec, location_of(spec.run.dir or folder))
    scheduler = scheduler_of(spec)
    roles = _roles(spec, Planner(spec).plan())
    manifests = scheduler.manifests(_without_values(roles))
    _write_manifests(run.manifests, manifests, says_so=True)
    print("They are a draft: the run's directory is not prepared, since its data or its place is unset or remote.")
    return 0
