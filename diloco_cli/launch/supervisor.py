"""Runs a spec on this machine. The syncer controls the run; this only starts processes and sees them out."""

import contextlib
import math
import signal
import subprocess
import time
from dataclasses import dataclass
from typing import Any

from diloco_cli.launch.children import Child, Children
from diloco_cli.launch.signals import ABORT_SIGNAL, STOP_SIGNALS, catching
from diloco_cli.report.display import Display
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.events import EventWriter
from diloco_cli.store.progress import summarize
from diloco_cli.sync.messages import RunState

_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Outcome:
    summary: dict[str, Any]
    exit_code: int


def supervise(run: RunDirectory, spec: RunSpec, display: Display) -> Outcome:
    with catching(*STOP_SIGNALS) as signals, EventWriter(run.events, "supervisor") as events:
        with Children(run, spec) as children:
            verdict = _Watch(spec, children, display, events).until_syncer_exits(signals)
        display.refresh()
        # The syncer's own account stands, unless it gave none or was only told to fail.
        if not display.progress.end or (verdict[0] == "failed" and display.progress.end["reason"] == ABORT_SIGNAL.name):
            events.record("run_end", state=verdict[0], reason=verdict[1])
        summary = summarize(run, spec)
    if summary["state"] == "stopped":
        return Outcome(summary, 128 + (signals[0] if signals else signal.SIGTERM))
    return Outcome(summary, 0 if summary["state"] == "finished" else 1)


class _Watch:
    def __init__(self, spec: RunSpec, children: Children, display: Display, events: EventWriter) -> None:
        self._spec, self._children, self._display, self._events = spec, children, display, events
        self._syncer = children.start_syncer()
        for island in spec.islands:
            children.start_island(island)
        self._verdict: tuple[RunState, str] | None = None
        self._give_up = math.inf

    def until_syncer_exits(self, signals: list[signal.Signals]) -> tuple[RunState, str]:
        """Returns how the run ended, as far as can be told from outside."""
        while self._syncer.running and len(signals) < 2 and time.monotonic() < self._give_up:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._syncer.process.wait(_POLL_SECONDS)
            exited = self._children.reap()
            self._display.refresh()
            if signals and not self._verdict:
                self._display.say("Saving and stopping. A second signal ends the run at once.")
                self._end("stopped", f"got {signals[0].name}", signal.SIGTERM)
            for child in exited:
                if child.process.returncode and not self._verdict:
                    self._crashed(child)
        return self._verdict or ("failed", f"the syncer {self._syncer.outcome}")

    def _crashed(self, child: Child) -> None:
        if child is self._syncer and self._display.progress.end:
            return
        self._events.record("process_exited", process=child.name, reason=child.outcome, log=str(child.log))
        if child is self._syncer:
            return
        islands_left = sum(other is not self._syncer for other in self._children.alive)
        if self._display.progress.islands[child.name].state == "starting":
            self._end("failed", f"while starting, {child.name} {child.outcome}", ABORT_SIGNAL)
        elif islands_left < self._spec.failure.quorum:
            self._end("failed", f"no quorum is left, since {child.name} {child.outcome}", ABORT_SIGNAL)

    def _end(self, state: RunState, reason: str, number: signal.Signals) -> None:
        self._verdict = state, reason
        self._give_up = time.monotonic() + self._spec.failure.outage_seconds
        self._syncer.process.send_signal(number)
        self._syncer.process.send_signal(signal.SIGCONT)
