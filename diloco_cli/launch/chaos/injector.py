"""Carries out a chaos schedule with real signals and real connections. Its victims are told nothing."""

import contextlib
import signal
import statistics
import threading
import time
from collections.abc import Callable

import psutil

from diloco_cli.launch.chaos.tcp_proxy import TcpProxy, syncer_ends
from diloco_cli.launch.local.process_pool import ProcessPool
from diloco_cli.spec.faults import FROM_WITHIN, Injection, Schedule
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.history.events import EventWriter
from diloco_cli.store.history.progress import Progress

_SLOW_CYCLE_SECONDS = 0.06


class FaultInjector:
    def __init__(
        self,
        spec: RunSpec,
        progress: Progress,
        pool: ProcessPool,
        pid_of: Callable[[str, int], int | None],
        syncer_address: Callable[[], str],
        events: EventWriter,
    ) -> None:
        self._pool = pool
        self._pid_of = pid_of
        self._events = events
        self._spec = spec
        names = [island.name for island in spec.islands]
        self._schedule = Schedule(spec, progress.injected, progress.training_seconds)
        is_relayed = spec.method.has_syncer and (self._schedule.touches_connections or spec.topology.shapes_links)
        ends = syncer_ends(spec, syncer_address, progress)
        self._proxies = {name: TcpProxy.shaped_by(spec.topology, ends) for name in names if is_relayed}
        self._calm = threading.Event()

    def detour(self, island: str) -> list[str]:
        """What an island has to dial, if its link is shaped or may be disturbed."""
        return self._proxies[island].addresses if self._proxies else []

    def tick(self, progress: Progress) -> None:
        has_stepped = any(island.recent for island in progress.islands.values())
        for injection in self._schedule.due(progress.position) if has_stepped else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                self._carry_out(injection, progress)

    def calm(self) -> None:
        """Ends the faults that are still in force."""
        self._calm.set()
        for proxy in self._proxies.values():
            proxy.mend()

    def close(self) -> None:
        self.calm()
        for proxy in self._proxies.values():
            proxy.close()

    def _carry_out(self, injection: Injection, progress: Progress) -> None:
        kind, target, host, seconds, _ = injection
        if kind in FROM_WITHIN or (pid := self._pid_of(target, host)) is None:
            return
        process = psutil.Process(pid)
        self._events.record("chaos", **injection.for_the_record(self._spec))
        proxies = [self._proxies[target]] if target in self._proxies else self._proxies.values()
        slowdown = injection.slowdown(self._spec.chaos)
        match kind:
            case "kill" | "preempt":
                process.send_signal(signal.SIGKILL if kind == "kill" else signal.SIGTERM)
            case "lose_host":
                self._pool.roles[target].away_until[host] = time.monotonic() + seconds
                process.kill()
            case "freeze":
                self._stall(process, seconds, stopped=seconds, running=0)
            case "slow":
                running = _SLOW_CYCLE_SECONDS / slowdown
                self._stall(process, seconds, stopped=_SLOW_CYCLE_SECONDS - running, running=running)
            case "cut" | "mute":
                for proxy in proxies:
                    (proxy.cut if kind == "cut" else proxy.mute)(seconds)
            case "slow_link":
                steps = [step["seconds"] for island in progress.islands.values() for step in island.recent]
                for proxy in proxies:
                    proxy.delay((slowdown - 1) * statistics.median(steps) / 2, seconds)

    def _stall(self, process: psutil.Process, seconds: float, stopped: float, running: float) -> None:
        def alternate() -> None:
            deadline = time.monotonic() + seconds
            with contextlib.suppress(psutil.NoSuchProcess):
                while time.monotonic() < deadline and not self._calm.is_set():
                    process.suspend()
                    self._calm.wait(stopped)
                    process.resume()
                    self._calm.wait(running)

        threading.Thread(target=alternate, name="chaos", daemon=True).start()
