"""What `diloco doctor` does on one machine. Run as a program, this reads a request and prints the findings."""

import sys
from pathlib import Path
from typing import Any

import jax
import msgspec

from diloco_cli.errors import DilocoError, log_cause
from diloco_cli.spec.checks.validation import validate
from diloco_cli.store.files.location import Disk, Location
from diloco_cli.store.paths import location_of
from diloco_cli.train import runtime
from diloco_cli.transport.file_service import RemoteLocation
from diloco_cli.transport.security import Security
from diloco_cli.worker import gpus
from diloco_cli.worker.devices import set_up_jax
from diloco_cli.worker.health import diagnostics
from diloco_cli.worker.health.diagnostics import Reading


class HealthCheckRequest(msgspec.Struct, frozen=True):
    config: dict[str, Any]
    pool: str
    is_quick: bool
    replaces_baseline: bool
    syncer: str | None
    security: Security | None


class Findings(msgspec.Struct):
    readings: list[Reading]
    baseline: dict[str, float]
    flags: list[str]
    baseline_file: str
    has_saved_baseline: bool


def examine(request: HealthCheckRequest) -> Findings:
    spec = validate(request.config, needed=())
    shape = spec.shape_of(spec.pools[request.pool])
    file = diagnostics.baseline_file(shape)
    needed = shape.devices_per_host
    baseline = {} if request.replaces_baseline else diagnostics.read_baseline(file)
    gpus.take(spec, shape)
    set_up_jax(spec.with_values("platform", compile_cache=None), needed)
    runtime.start(shape.chip, spec, rank=None)

    readings = list(diagnostics.measure_devices(shape, request.is_quick))
    readings += () if request.is_quick else diagnostics.measure_storage(_existing(location_of(spec.run.dir or ".")))
    address = request.syncer
    if address and (security := request.security):
        readings += diagnostics.measure_link(lambda: RemoteLocation.root(address, security), spec.network)
    flags = list(diagnostics.flags(readings, baseline))
    found = jax.local_device_count()
    if found < needed:
        flags.append(f"A host of pool {request.pool} needs {needed} devices, and this one has {found}.")
    new = {each.key: each.value for each in readings if each.is_of_a_device and each.key not in baseline}
    if new:
        diagnostics.save_baseline(file, baseline | new)
    return Findings(readings, baseline, flags, str(file), bool(new))


def _existing(folder: Location) -> Location:
    """A run's directory is not made just to be measured."""
    while isinstance(folder, Disk) and not Path(folder).is_dir():
        folder = folder.parent
    return folder


if __name__ == "__main__":
    try:
        findings = examine(msgspec.json.decode(sys.stdin.buffer.read(), type=HealthCheckRequest))
    except DilocoError as error:
        log_cause(error)
        sys.exit(error.exit_code)
    print(f"\n{msgspec.json.encode(findings).decode()}")
