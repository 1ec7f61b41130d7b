"""Which islands a launch begins with, and the names of those that join it."""

from collections.abc import Sequence

from diloco_cli.spec.prices import prices_at_launch
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.history.digest import read_progress
from diloco_cli.store.history.events import EventWriter


def record_launch(spec: RunSpec, events: EventWriter) -> None:
    names = [island.name for island in spec.islands]
    prices = prices_at_launch(spec)
    events.record("launched", islands=names, seats=spec.active_slots, devices=spec.active_devices, prices=prices)


def name_joiners(run: RunDirectory, specs: Sequence[RunSpec]) -> list[str]:
    """Stores the spec of each joining island, and returns their names, which are numbered after all known islands."""
    known_names = read_progress(run, specs[0]).islands
    first_index = max(int(name.rpartition("-")[2]) for name in known_names) + 1
    return [run.add_joiner(spec, first_index) for spec in specs]
