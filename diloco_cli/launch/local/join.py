"""Adds islands on this machine to a live run, and keeps them running until the run ends or they are told to leave."""

import contextlib
import functools
import time
from collections.abc import Sequence, Sized

from diloco_cli import clock
from diloco_cli.errors import DilocoError
from diloco_cli.launch.chaos.tcp_proxy import FarEnd, TcpProxy, syncer_ends
from diloco_cli.launch.local.process_pool import POLL_SECONDS, ProcessPool, RoleProcesses
from diloco_cli.report.display import Display
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.history.events import EventWriter
from diloco_cli.store.leader_lease import LeaderLeases, latest_time_shown
from diloco_cli.worker.signals import catching_stops


def join(run: RunDirectory, spec: RunSpec, names: list[str], display: Display) -> int:
    """Runs the islands of these names until they leave or the run ends, and returns the exit code.

    `spec` is the run's, with the new islands' own mesh and batch size.
    """
    clock.start_from(latest_time_shown(run))
    display.say(f"Adding {', '.join(names)} to {run.path}. On SIGTERM or Ctrl-C they leave, and the run goes on.")
    with (
        catching_stops() as signals,
        EventWriter(run.events, "join") as events,
        contextlib.ExitStack() as links,
        ProcessPool(run, spec, events) as pool,
    ):
        leases = LeaderLeases(run.leases)
        ends = syncer_ends(spec, functools.partial(_syncer_address, leases), display.progress)
        roles = [pool.add_island(spec.joiner(name), _shaped_link(spec, ends, links)) for name in names]
        while not (signals or display.progress.end or all(role.is_vacant for role in roles)):
            run.path.guard()
            pool.start_due()
            time.sleep(POLL_SECONDS)
            _look_after(pool, roles, display)
        _terminate(pool, spec.failure.progress_seconds, signals)
    reasons = [role.give_up_reason for role in roles if role.give_up_reason]
    if reasons:
        raise DilocoError("\n".join(f"{reason[0].upper()}{reason[1:]}." for reason in reasons))
    return 128 + signals[0] if signals else 0


def _look_after(pool: ProcessPool, roles: Sequence[RoleProcesses], display: Display) -> None:
    """Ends the islands that have fallen silent, and plans the restart of those that have failed."""
    exits = list(pool.exits())
    display.refresh()
    for role in roles:
        if role.name in display.progress.islands:
            pool.watch_island(role, display.progress.islands[role.name])
    for role, child in exits:
        has_failed = child.process.returncode and not (child.was_terminated or role.is_retired)
        if has_failed and not display.progress.end:
            pool.plan_restart(role, child)


def _syncer_address(leases: LeaderLeases) -> str:
    lease = leases.current()
    return lease.address if lease else ""


def _shaped_link(spec: RunSpec, ends: Sequence[FarEnd], links: contextlib.ExitStack) -> list[str]:
    """Starts a proxy if the run's links are shaped, and returns its addresses to dial. `links` closes it."""
    if not spec.topology.shapes_links:
        return []
    proxy = TcpProxy.shaped_by(spec.topology, ends)
    links.callback(proxy.close)
    return proxy.addresses


def _terminate(pool: ProcessPool, timeout_seconds: float, signals: Sized) -> None:
    """Sends SIGTERM to the islands, and waits for each to finish its step, unless a second signal comes."""
    children = [child for role in pool.roles.values() for child in role.children.values()]
    for child in children:
        with contextlib.suppress(ProcessLookupError):
            child.process.terminate()
    deadline = time.monotonic() + timeout_seconds
    while any(child.running for child in children) and len(signals) < 2 and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
