"""Keeps processes running: restarts what has exited, and ends what is stuck."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.sections import Failure
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.events import EventWriter
from diloco_cli.store.progress import IslandProgress
from diloco_cli.worker.processes import Child, Spawner

POLL_SECONDS = 0.1
MAX_BACKOFF_SECONDS = 60
_SLEEP_SECONDS = 3


@dataclass
class Slot:
    """One role, through all the processes that fill it."""

    name: str
    spawn: Callable[[int], Child]  # a host's process
    hosts: int = 1
    children: dict[int, Child] = field(default_factory=dict)  # by host; they are restarted together
    away_until: dict[int, float] = field(default_factory=dict)  # hosts that cannot be started yet
    is_up: bool = False
    started: float = 0.0
    start_at: float = 0.0  # infinite when no start is planned
    restarts: int = 0
    crash_streak: int = 0
    has_worked: bool = False  # in any life
    is_working: bool = False  # in this one
    fate: str | None = None  # why it is not restarted

    @property
    def pids(self) -> list[int]:
        return [child.process.pid for child in self.children.values()]

    @property
    def is_vacant(self) -> bool:
        return not self.is_up and self.start_at == math.inf

    def kill(self) -> None:
        for child in self.children.values():
            child.kill()


class Crew(contextlib.AbstractContextManager["Crew"]):
    """No process outlives this context, nor this process."""

    def __init__(self, run: RunDirectory, spec: RunSpec, events: EventWriter) -> None:
        self._failure, self._events = spec.failure, events
        self._lifeline = os.pipe()
        self.spawner = Spawner(run, spec, self._lifeline[0])
        self._last_look = self._awake_since = time.time()
        self.slots: dict[str, Slot] = {}

    def __exit__(self, *_: object) -> None:
        for slot in self.slots.values():
            slot.kill()
        for descriptor in self._lifeline:
            os.close(descriptor)

    def add(self, name: str, spawn: Callable[[int], Child], hosts: int = 1) -> Slot:
        self.slots[name] = Slot(name, spawn, hosts)
        return self.slots[name]

    def start_due(self, *only: Slot) -> None:
        for slot in only or self.slots.values():
            if not slot.is_up and time.monotonic() >= slot.start_at:
                slot.is_up, slot.started, slot.start_at, slot.is_working = True, time.time(), math.inf, False
            for host in range(slot.hosts) if slot.is_up else ():
                if host not in slot.children and time.monotonic() >= slot.away_until.get(host, 0):
                    slot.children[host] = slot.spawn(host)

    def exits(self) -> Iterator[tuple[Slot, Child]]:
        """When one host exits, the rest of its island is ended. Gives the host that is most likely the cause."""
        for slot in self.slots.values():
            if ended := [child for child in slot.children.values() if not child.running]:
                slot.kill()
                slot.children, slot.is_up = {}, False
                yield slot, max(ended, key=lambda child: child.blame)

    def plan_restart(self, slot: Slot, child: Child, wanted: bool = True) -> None:
        failure, delay = self._failure, None
        if child.process.wait() > 0 and not (child.was_preempted or slot.has_worked):
            # An error of its own before it ever worked would only happen again.
            slot.fate = f"while starting, {child.name} {child.outcome}"
        elif wanted and not child.was_preempted and slot.restarts >= failure.max_restarts:
            slot.fate = f"{child.name} {child.outcome}, with failure.max_restarts={failure.max_restarts} used up"
        elif wanted:
            slot.restarts += not child.was_preempted
            slot.crash_streak = 0 if slot.is_working else min(slot.crash_streak + 1, 30)
            delay = min(failure.backoff_seconds * 2**slot.crash_streak, MAX_BACKOFF_SECONDS)
            slot.start_at = time.monotonic() + delay
        self._events.record(
            "process_exited",
            process=slot.name,
            host=child.host,
            reason=child.outcome,
            log=str(child.log),
            restart_in=delay,
            is_given_up=bool(slot.fate),
        )

    def watch_island(self, slot: Slot, island: IslandProgress) -> None:
        """An island that is only cut off goes on recording steps or waits, and is left to reconnect."""
        if island.ready > slot.started > 0:
            slot.has_worked = slot.is_working = True
        self.end_if_silent(slot, max(slot.started, island.last_sign), _patience(self._failure, slot, island))

    def end_if_silent(self, slot: Slot, last_sign: float, seconds: float) -> None:
        if any(child.running for child in slot.children.values()) and self.is_stuck(slot.name, last_sign, seconds):
            slot.kill()

    def is_stuck(self, name: str, last_sign: float, seconds: float) -> bool:
        """Silence counts only while we were awake to hear: the whole machine may have slept."""
        now = time.time()
        if now - self._last_look > _SLEEP_SECONDS:
            self._awake_since = now
        self._last_look = now
        if is_stuck := now - max(last_sign, self._awake_since) > seconds:
            self._events.record("process_stuck", process=name, seconds=round(seconds))
        return is_stuck


def _patience(failure: Failure, slot: Slot, island: IslandProgress) -> float:
    if not slot.is_working:
        return failure.startup_seconds
    if island.state != "lost":
        return 2 * failure.progress_seconds  # a syncer would have judged it sooner
    # One whose connection only broke says nothing until its step ends.
    return failure.heartbeat_seconds + max((step["seconds"] for step in island.recent), default=0)
