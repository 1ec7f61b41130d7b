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
    """Says what to measure on a machine of one pool. With a `syncer` and `security`, that includes the link."""

    config: dict[str, Any]
    pool: str
    is_quick: bool
    replaces_baseline: bool
    syncer: str | None
    security: Security | None


class Findings(msgspec.Struct):
    """Holds a machine's readings, the baseline that they were compared with, and `flags` that say what is wrong."""

    readings: list[Reading]
    baseline: dict[str, float]
    flags: list[str]
    baseline_file: str
    has_saved_baseline: bool


def examine(request: HealthCheckRequest) -> Findings:
    """Measures this machine. A device's readings that the baseline does not have yet are saved to it."""
    spec = validate(request.config, needed=())
    shape = spec.shape_of(spec.pools[request.pool])
    file = diagnostics.baseline_file(shape)
    needed_devices = shape.devices_per_host
    baseline = {} if request.replaces_baseline else diagnostics.read_baseline(file)
    gpus.take(spec, shape)
    set_up_jax(spec.with_values("platform", compile_cache=None), needed_devices)
    runtime.start(shape.chip, spec, rank=None)

    readings = list(diagnostics.measure_devices(shape, request.is_quick))
    if not request.is_quick:
        readings += diagnostics.measure_storage(_nearest_existing(location_of(spec.run.dir or ".")))
    address = request.syncer
    security = request.security
    if address and security:
        readings += diagnostics.measure_link(lambda: RemoteLocation.root(address, security), spec.network)

    flags = list(diagnostics.flags(readings, baseline))
    found_devices = jax.local_device_count()
    if found_devices < needed_devices:
        flags.append(f"A host of pool {request.pool} needs {needed_devices} devices, and this one has {found_devices}.")

    new_values = {
        reading.key: reading.value for reading in readings if reading.is_of_a_device and reading.key not in baseline
    }
    if new_values:
        diagnostics.save_baseline(file, baseline | new_values)
    return Findings(readings, baseline, flags, str(file), has_saved_baseline=bool(new_values))


def _nearest_existing(folder: Location) -> Location:
    """Returns the folder, or its nearest parent that exists. A run's directory is not made just to be measured."""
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
