"""Starts the processes of a run on this machine, restarts those that exit, and ends those that fall silent.

`diloco train` and `diloco join` both keep their processes in a `ProcessPool`. On a cluster, the scheduler restarts.
"""

import contextlib
import functools
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from diloco_cli import clock
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.sections import Failure
from diloco_cli.spec.topology import IslandSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.history.events import EventWriter
from diloco_cli.store.history.progress import IslandProgress
from diloco_cli.worker.processes import Child, Spawner
from diloco_cli.worker.restart_rule import RestartRule

POLL_SECONDS = 0.1
_SLEEP_SECONDS = 3


@dataclass
class RoleProcesses:
    """One role, through all the processes that fill it."""

    name: str
    spawn: Callable[[int], Child]  # a host's process
    restart_rule: RestartRule
    hosts: int = 1
    children: dict[int, Child] = field(default_factory=dict)  # by host; they are restarted together
    away_until: dict[int, float] = field(default_factory=dict)  # hosts that cannot be started yet
    is_up: bool = False
    started: float = 0.0
    start_at: float = 0.0  # infinite when no start is planned
    has_worked: bool = False  # in any incarnation
    is_working: bool = False  # in this one
    give_up_reason: str | None = None

    @property
    def pids(self) -> list[int]:
        return [child.process.pid for child in self.children.values()]

    @property
    def is_vacant(self) -> bool:
        return not self.is_up and self.start_at == math.inf

    def kill(self) -> None:
        for child in self.children.values():
            child.kill()


class ProcessPool(contextlib.AbstractContextManager["ProcessPool"]):
    """No process outlives this context, nor this process."""

    def __init__(self, run: RunDirectory, spec: RunSpec, events: EventWriter) -> None:
        self._failure = spec.failure
        self._events = events
        self._parent_pipe = os.pipe()
        self.spawner = Spawner(run, spec, self._parent_pipe[0])
        self._last_look = self._awake_since = clock.now()
        self.roles: dict[str, RoleProcesses] = {}

    def __exit__(self, *_: object) -> None:
        for role in self.roles.values():
            role.kill()
        for descriptor in self._parent_pipe:
            os.close(descriptor)

    def add(self, name: str, spawn: Callable[[int], Child], hosts: int = 1) -> RoleProcesses:
        rule = RestartRule(self._failure.max_restarts, self._failure.backoff_seconds)
        self.roles[name] = RoleProcesses(name, spawn, rule, hosts)
        return self.roles[name]

    def add_island(self, island: IslandSpec, dials: Sequence[str] = ()) -> RoleProcesses:
        return self.add(island.name, functools.partial(self.spawner.island, island, dials=dials), island.shape.hosts)

    def start_due(self, *only: RoleProcesses) -> None:
        for role in only or self.roles.values():
            if not role.is_up and time.monotonic() >= role.start_at:
                role.is_up, role.started, role.start_at, role.is_working = True, clock.now(), math.inf, False
            for host in range(role.hosts) if role.is_up else ():
                if host not in role.children and time.monotonic() >= role.away_until.get(host, 0):
                    role.children[host] = role.spawn(host)

    def exits(self) -> Iterator[tuple[RoleProcesses, Child]]:
        """When one host exits, the rest of its island is ended. Gives the host that is most likely the cause."""
        for role in self.roles.values():
            ended = [child for child in role.children.values() if not child.running]
            if ended:
                role.kill()
                role.children = {}
                role.is_up = False
                yield role, max(ended, key=lambda child: child.blame)

    def plan_restart(self, role: RoleProcesses, child: Child, wanted: bool = True) -> None:
        failure = self._failure
        delay = None
        if child.process.wait() > 0 and not (child.was_preempted or role.has_worked):
            # An error of its own before it ever worked would only happen again.
            role.give_up_reason = f"while starting, {child.name} {child.outcome}"
        elif wanted:
            delay = role.restart_rule.delay_after_exit(child.was_preempted, role.is_working)
            if delay is None:
                limit = f"failure.max_restarts={failure.max_restarts}"
                role.give_up_reason = f"{child.name} {child.outcome}, with {limit} used up"
            else:
                role.start_at = time.monotonic() + delay
        self._events.record(
            "process_exited",
            process=role.name,
            host=child.host,
            reason=child.outcome,
            log=str(child.log),
            restart_in=delay,
            is_given_up=bool(role.give_up_reason),
        )

    def watch_island(self, role: RoleProcesses, island: IslandProgress) -> None:
        """An island that is only cut off goes on recording steps or waits, and is left to reconnect."""
        if island.ready > role.started > 0:
            role.has_worked = role.is_working = True
        self.end_if_silent(role, max(role.started, island.last_sign), _timeout(self._failure, role, island))

    def end_if_silent(self, role: RoleProcesses, last_sign: float, seconds: float) -> None:
        if any(child.running for child in role.children.values()) and self.is_stuck(role.name, last_sign, seconds):
            role.kill()

    def forgive_silence(self) -> None:
        self._awake_since = clock.now()

    def is_stuck(self, name: str, last_sign: float, seconds: float) -> bool:
        """Time during which the whole machine was suspended does not count."""
        now = clock.now()
        if now - self._last_look > _SLEEP_SECONDS:
            self.forgive_silence()
        self._last_look = now
        is_stuck = now - max(last_sign, self._awake_since) > seconds
        if is_stuck:
            self._events.record("process_stuck", process=name, seconds=round(seconds))
        return is_stuck


def _timeout(failure: Failure, role: RoleProcesses, island: IslandProgress) -> float:
    if not role.is_working:
        return failure.startup_seconds
    if island.state != "lost":
        return 2 * failure.progress_seconds  # a syncer would have judged it sooner
    # One whose connection only broke says nothing until its step ends.
    return failure.heartbeat_seconds + max((step["seconds"] for step in island.recent), default=0)
