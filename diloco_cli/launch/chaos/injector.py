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

_SLOW_CYCLE_SECONDS = 0.06  # a slow process is stopped and resumed once in this time


class FaultInjector:
    """Injects a local run's faults as they fall due, and owns the proxies that stand for its islands' links."""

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
        self._schedule = Schedule(spec, progress.injected, progress.training_seconds)
        is_relayed = spec.method.has_syncer and (self._schedule.touches_connections or spec.topology.shapes_links)
        ends = syncer_ends(spec, syncer_address, progress)
        self._proxies: dict[str, TcpProxy] = {}  # by island
        if is_relayed:
            self._proxies = {island.name: TcpProxy.shaped_by(spec.topology, ends) for island in spec.islands}
        self._calm = threading.Event()

    def detour(self, island: str) -> list[str]:
        """Returns the proxy's addresses for an island to dial, or none if its link is neither shaped nor disturbed."""
        return self._proxies[island].addresses if self._proxies else []

    def tick(self, progress: Progress) -> None:
        """Injects the faults that have become due. None is injected before some island has taken a step."""
        has_stepped = any(island.recent for island in progress.islands.values())
        if not has_stepped:
            return
        for injection in self._schedule.due(progress.position):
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
        """Records and injects one fault, unless its target is down or injects that kind into itself."""
        kind, target, host, seconds, _ = injection
        if kind in FROM_WITHIN:
            return
        pid = self._pid_of(target, host)
        if pid is None:
            return
        process = psutil.Process(pid)
        self._events.record("chaos", **injection.for_the_record(self._spec))

        # A fault of the syncer's or a shard's link is one of every island's link.
        proxies = [self._proxies[target]] if target in self._proxies else self._proxies.values()
        slowdown = injection.slowdown(self._spec.chaos)
        match kind:
            case "kill":
                process.send_signal(signal.SIGKILL)
            case "preempt":
                process.send_signal(signal.SIGTERM)
            case "lose_host":
                self._pool.roles[target].away_until[host] = time.monotonic() + seconds
                process.kill()
            case "freeze":
                self._stall(process, seconds, stopped=seconds, running=0)
            case "slow":
                running = _SLOW_CYCLE_SECONDS / slowdown
                self._stall(process, seconds, stopped=_SLOW_CYCLE_SECONDS - running, running=running)
            case "cut":
                for proxy in proxies:
                    proxy.cut(seconds)
            case "mute":
                for proxy in proxies:
                    proxy.mute(seconds)
            case "slow_link":
                step_seconds = [step["seconds"] for island in progress.islands.values() for step in island.recent]
                for proxy in proxies:
                    added_round_trip = (slowdown - 1) * statistics.median(step_seconds)
                    proxy.delay(added_round_trip / 2, seconds)

    def _stall(self, process: psutil.Process, seconds: float, stopped: float, running: float) -> None:
        """Starts a thread that, for `seconds`, suspends the process for `stopped` and lets it run for `running`."""

        def alternate() -> None:
            deadline = time.monotonic() + seconds
            with contextlib.suppress(psutil.NoSuchProcess):
                while time.monotonic() < deadline and not self._calm.is_set():
                    process.suspend()
                    self._calm.wait(stopped)
                    process.resume()
                    self._calm.wait(running)

        threading.Thread(target=alternate, name="chaos", daemon=True).start()
