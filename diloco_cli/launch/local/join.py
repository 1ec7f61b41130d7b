"""Adds islands on this machine to a live run, and keeps them running until the run ends or they are called off."""

import contextlib
import functools
import time
from collections.abc import Sized

from diloco_cli.errors import REGROUP_EXIT_CODE, REPLACE_EXIT_CODE, DilocoError
from diloco_cli.launch.local.restart_policy import POLL_SECONDS, Crew
from diloco_cli.report.display import Display
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.events import EventWriter
from diloco_cli.store.progress import Progress
from diloco_cli.worker.signals import catching_stops


def name_joiners(run: RunDirectory, spec: RunSpec, count: int) -> list[str]:
    first_index = max(int(name.rpartition("-")[2]) for name in Progress.read(run, spec).islands) + 1
    return [run.add_joiner(spec, first_index) for _ in range(count)]


def join(run: RunDirectory, spec: RunSpec, names: list[str], display: Display) -> int:
    """`spec` is the run's, with the new islands' own mesh and batch size. Returns an exit code."""
    display.say(f"Adding {', '.join(names)} to {run.path}. On SIGTERM or Ctrl-C they leave, and the run goes on.")
    with catching_stops() as signals, EventWriter(run.events, "join") as events, Crew(run, spec, events) as crew:
        slots = [
            crew.add(island.name, functools.partial(crew.spawner.island, island), island.shape.hosts)
            for island in map(spec.joiner, names)
        ]
        while not (signals or display.progress.end or all(slot.is_vacant for slot in slots)):
            crew.start_due()
            time.sleep(POLL_SECONDS)
            exits = list(crew.exits())
            display.refresh()
            for slot in slots:
                if slot.name in display.progress.islands:
                    crew.watch_island(slot, display.progress.islands[slot.name])
            for slot, child in exits:
                has_left = child.was_preempted and child.process.returncode not in (
                    REGROUP_EXIT_CODE,
                    REPLACE_EXIT_CODE,
                )
                if child.process.returncode and not (has_left or display.progress.end):
                    crew.plan_restart(slot, child)
        _call_off(crew, spec.failure.progress_seconds, signals)
    if fates := [slot.fate for slot in slots if slot.fate]:
        raise DilocoError("\n".join(f"{fate[0].upper()}{fate[1:]}." for fate in fates))
    return 128 + signals[0] if signals else 0


def _call_off(crew: Crew, patience_seconds: float, signals: Sized) -> None:
    """Each island finishes its step first, unless a second signal comes."""
    children = [child for slot in crew.slots.values() for child in slot.children.values()]
    for child in children:
        with contextlib.suppress(ProcessLookupError):
            child.process.terminate()
    deadline = time.monotonic() + patience_seconds
    while any(child.running for child in children) and len(signals) < 2 and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
