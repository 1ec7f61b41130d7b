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
from diloco_cli.store.history.island_progress import IslandProgress
from diloco_cli.worker.processes import Child, Spawner
from diloco_cli.worker.restart_rule import RestartRule

POLL_SECONDS = 0.1
_SLEEP_SECONDS = 3  # a longer gap between two looks means that the whole machine was suspended


@dataclass
class RoleProcesses:
    """The state of one role, such as an island or the syncer, through all the processes that fill it."""

    name: str
    spawn: Callable[[int], Child]  # starts the process of the host with that index
    restart_rule: RestartRule
    hosts: int = 1
    children: dict[int, Child] = field(default_factory=dict)  # by host; they are restarted together
    away_until: dict[int, float] = field(default_factory=dict)  # by host: it cannot be started before then
    is_up: bool = False
    started: float = 0.0  # in the run's time
    start_at: float = 0.0  # in monotonic time; infinite when no start is planned
    has_worked: bool = False  # in any incarnation
    is_working: bool = False  # in the present incarnation
    give_up_reason: str | None = None
    is_retired: bool = False  # it has left the run, and is never started again

    @property
    def pids(self) -> list[int]:
        return [child.process.pid for child in self.children.values()]

    @property
    def is_vacant(self) -> bool:
        """Whether the role is down, with no start planned."""
        return not self.is_up and (self.is_retired or self.start_at == math.inf)

    def kill(self) -> None:
        for child in self.children.values():
            child.kill()


class ProcessPool(contextlib.AbstractContextManager["ProcessPool"]):
    """Holds the processes of several roles. None of them outlives this context, or this process."""

    def __init__(self, run: RunDirectory, spec: RunSpec, events: EventWriter) -> None:
        self._failure = spec.failure
        self._events = events
        self._parent_pipe = os.pipe()
        read_end, _ = self._parent_pipe
        self.spawner = Spawner(run, spec, read_end)
        self._last_look = clock.now()
        self._awake_since = self._last_look
        self.roles: dict[str, RoleProcesses] = {}

    def __exit__(self, *_: object) -> None:
        for role in self.roles.values():
            role.kill()
        for descriptor in self._parent_pipe:
            os.close(descriptor)

    def add(self, name: str, spawn: Callable[[int], Child], hosts: int = 1) -> RoleProcesses:
        """Adds a role, whose processes the next call of `start_due` starts."""
        rule = RestartRule(self._failure.max_restarts, self._failure.backoff_seconds)
        self.roles[name] = RoleProcesses(name, spawn, rule, hosts)
        return self.roles[name]

    def add_island(self, island: IslandSpec, dials: Sequence[str] = ()) -> RoleProcesses:
        return self.add(island.name, functools.partial(self.spawner.island, island, dials=dials), island.shape.hosts)

    def start_due(self, *only: RoleProcesses) -> None:
        """Starts the roles whose time has come, and hosts that are back. Given any roles, it looks at `only` those."""
        for role in only or self.roles.values():
            if role.is_retired:
                continue
            if not role.is_up and time.monotonic() >= role.start_at:
                role.is_up = True
                role.started = clock.now()
                role.start_at = math.inf
                role.is_working = False
            if not role.is_up:
                continue
            for host in range(role.hosts):
                if host not in role.children and time.monotonic() >= role.away_until.get(host, 0):
                    role.children[host] = role.spawn(host)

    def exits(self) -> Iterator[tuple[RoleProcesses, Child]]:
        """Yields each role of which a process has exited, with the process that is most likely the cause.

        When one host exits, the rest of its island is ended.
        """
        for role in self.roles.values():
            ended = [child for child in role.children.values() if not child.running]
            if ended:
                role.kill()
                role.children = {}
                role.is_up = False
                yield role, max(ended, key=lambda child: child.blame)

    def plan_restart(self, role: RoleProcesses, child: Child, wanted: bool = True) -> None:
        """Records the child's exit, and schedules the role's restart if that is `wanted`, or gives the role up."""
        delay = None
        has_own_error = child.process.wait() > 0 and not child.was_preempted
        if has_own_error and not role.has_worked:
            # An error of its own before it ever worked would only happen again.
            role.give_up_reason = f"while starting, {child.name} {child.outcome}"
        elif wanted:
            delay = role.restart_rule.delay_after_exit(child.was_preempted, role.is_working)
            if delay is None:
                limit = f"failure.max_restarts={self._failure.max_restarts}"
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
        """Notes when an island has got to work, and ends it once its events have been silent for too long.

        An island that is only cut off goes on recording steps or waits, and is left to reconnect.
        """
        role.is_retired = island.is_retired
        is_ready_since_start = island.ready > role.started > 0
        if is_ready_since_start:
            role.has_worked = True
            role.is_working = True
        last_sign = max(role.started, island.last_sign)
        self.end_if_silent(role, last_sign, _timeout(self._failure, role, island))

    def end_if_silent(self, role: RoleProcesses, last_sign: float, seconds: float) -> None:
        """Kills the role's processes if more than `seconds` have passed since their last sign of life."""
        if any(child.running for child in role.children.values()) and self.is_stuck(role.name, last_sign, seconds):
            role.kill()

    def forgive_silence(self) -> None:
        """Makes every role's silence count only from this moment on."""
        self._awake_since = clock.now()

    def is_stuck(self, name: str, last_sign: float, seconds: float) -> bool:
        """Returns whether more than `seconds` have passed since a last sign of life, and records an event if so.

        Time during which the whole machine was suspended does not count.
        """
        now = clock.now()
        if now - self._last_look > _SLEEP_SECONDS:
            self.forgive_silence()
        self._last_look = now
        is_stuck = now - max(last_sign, self._awake_since) > seconds
        if is_stuck:
            self._events.record("process_stuck", process=name, seconds=round(seconds))
        return is_stuck


def _timeout(failure: Failure, role: RoleProcesses, island: IslandProgress) -> float:
    """Returns the seconds for which an island may be silent before it is ended."""
    if role.is_retired:
        return failure.heartbeat_seconds
    if not role.is_working:
        return failure.startup_seconds
    if island.state != "lost":
        return 2 * failure.progress_seconds  # a syncer would have judged it sooner
    # An island whose connection only broke says nothing until its step ends.
    return failure.heartbeat_seconds + max((step["seconds"] for step in island.recent), default=0)
