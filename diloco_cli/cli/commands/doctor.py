"""Measure this machine as a host of the run: its devices, its storage and its link to a syncer. The first figures
become its baseline. Exits with 1 if anything is flagged.

examples:
  diloco doctor
  diloco doctor +experiment=single_gpu --syncer hub.example.org:7447 --secrets secrets/
"""

import json
from collections.abc import Iterator
from pathlib import Path

import jax
from rich.table import Table

from diloco_cli.cli.arguments import COMPOSING, JSON, Argument, Options, flag
from diloco_cli.cli.config.compose import compose_spec
from diloco_cli.errors import InputError
from diloco_cli.plan.planner import Planner
from diloco_cli.report.display import plain_console
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.location import Disk, Location
from diloco_cli.train import runtime
from diloco_cli.transport.file_service import RemoteLocation
from diloco_cli.transport.security import Security
from diloco_cli.wording import one_of
from diloco_cli.worker import diagnostics
from diloco_cli.worker.devices import set_up_jax

ARGUMENTS = (
    *COMPOSING,
    Argument("--pool", help="which of the run's pools this machine is in; default: the first"),
    flag("--quick", help="only each device's matrix products and memory"),
    Argument("--syncer", metavar="HOST:PORT", help="also time the link to this syncer, which must be live"),
    Argument("--secrets", metavar="DIR", type=Path, help="with the token and certificate.pem of its run"),
    flag("--new-baseline", help="replace the baseline by these figures"),
    JSON,
)


def run(options: Options) -> int:
    spec = compose_spec(options.overrides, options.config_dir, options.config_name, needed=())
    if (pool := options.pool or next(iter(spec.pools))) not in spec.pools:
        raise InputError(f"--pool {pool} must be {one_of(spec.pools)}.")
    shape = spec.shape_of(spec.pools[pool])
    security = options.syncer and Security.without_spec(options.secrets and Location.of(options.secrets))
    file = diagnostics.baseline_file(shape)
    baseline = {} if options.new_baseline else diagnostics.read_baseline(file)
    set_up_jax(spec.with_values("platform", compile_cache=None), shape.devices // shape.hosts)
    runtime.start(shape.chip, spec.failure, rank=None)

    readings = list(diagnostics.measure_devices(shape, options.quick))
    readings += () if options.quick else diagnostics.measure_storage(_existing(Location.of(spec.run.dir or ".")))
    if security:
        readings += diagnostics.measure_link(lambda: RemoteLocation.root(options.syncer, security), spec.network)
    flags = [*diagnostics.flags(readings, baseline), *_shortfalls(spec, pool, readings)]
    if new := {each.key: each.value for each in readings if each.is_of_a_device and each.key not in baseline}:
        diagnostics.save_baseline(file, baseline | new)

    if options.json:
        rows = [each._asdict() | {"baseline": baseline.get(each.key)} for each in readings]
        print(json.dumps({"readings": rows, "flags": flags, "baseline_file": str(file)}))
    else:
        plain_console().print(_table(readings, baseline))
        print("\n".join([*([f"Saved a baseline in {file}."] if new else []), *(flags or ["Nothing is flagged."])]))
    return int(bool(flags))


def _existing(folder: Location) -> Location:
    """A run's directory is not made just to be measured."""
    while isinstance(folder, Disk) and not Path(folder).is_dir():
        folder = folder.parent
    return folder


def _shortfalls(spec: RunSpec, pool: str, readings: list[diagnostics.Reading]) -> Iterator[str]:
    plan, shape = Planner(spec).plan(), spec.shape_of(spec.pools[pool])
    if (found := jax.local_device_count()) < (needed := shape.devices // shape.hosts):
        yield f"A host of pool {pool} needs {needed} devices, and this one has {found}."
    gibibytes = next((each for each in plan.pools if each.name == pool), plan.pools[0]).bytes_per_device / 2**30
    needs = {"memory": gibibytes, "up": plan.gbps_per_island, "down": plan.gbps_per_island}
    for each in readings:
        if each.value < needs.get(each.measure, 0):
            yield f"{each.key} is at {each.value:.3g} {each.unit}, and the run needs {needs[each.measure]:.3g}."


def _table(readings: list[diagnostics.Reading], baseline: dict[str, float]) -> Table:
    table = Table("", "", "measured", "of baseline", box=None, pad_edge=False, header_style="dim")
    for each in readings:
        share = f"{each.value / baseline[each.key]:.0%}" if baseline.get(each.key) else ""
        table.add_row(each.subject, each.measure, f"{each.value:.3g} {each.unit}", share)
    return table
