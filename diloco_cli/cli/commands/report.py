"""Write one HTML file about a run, live or ended, or about several compared. It needs no network to open.

examples:
  diloco report runs/mine
  diloco report runs/int4 runs/bf16 --out codecs.html
  diloco report runs/grid        (every run of a sweep)
"""

import gc
from pathlib import Path

from diloco_cli.cli.arguments import Argument, Options
from diloco_cli.cli.config.compose import compose_spec
from diloco_cli.errors import InputError
from diloco_cli.launch.status import status
from diloco_cli.report.console import plain_console
from diloco_cli.report.history import History
from diloco_cli.report.page import render
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.location import Disk, Location, absolute
from diloco_cli.store.paths import location_of
from diloco_cli.store.sweep import SweepDirectory

ARGUMENTS = (
    Argument("runs", nargs="+", metavar="RUN", help="the directory of a run, or of a sweep"),
    Argument("-o", "--out", metavar="FILE", help="default: report.html in the first directory"),
)


def run(options: Options) -> int:
    directories = {}  # by absolute path, so that a run that is named twice is shown once
    for name in options.runs:
        for directory in _runs_in(location_of(name)):
            directories[absolute(str(directory.path))] = directory
    gc.disable()  # events make no cycles, and looking through millions of them takes seconds
    histories = list(map(History, directories.values()))
    states = [status(history.run, history.spec, history.progress, scheduled={})["state"] for history in histories]
    out = location_of(options.out) if options.out else location_of(options.runs[0]) / "report.html"
    out.write(render(histories, states, defaults=compose_spec([]).with_devices_settled()))
    plain_console().print(f"Wrote {out}.", soft_wrap=True)
    return 0


def _runs_in(folder: Location) -> list[RunDirectory]:
    """Returns the run in a folder or, if it holds a sweep, the runs of the points that have begun."""
    if not (isinstance(folder, Disk) and RunDirectory(folder).is_sweep):
        return [RunDirectory(folder)]
    points = SweepDirectory(Path(folder)).runs
    begun = [point for point in points if point.exists]
    if not begun:
        raise InputError(f"No point of the sweep in {folder} has begun.")
    missing = len(points) - len(begun)
    if missing:
        print(f"Points that have not begun, and are left out: {missing}.")
    return begun
