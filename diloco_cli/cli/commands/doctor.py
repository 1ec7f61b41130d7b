"""Measure this machine as a host of the run: its devices, its storage and its link to a syncer. The first figures
become its baseline. With platform=ssh, check the disks of the run's hosts and their way to the syncer's port, then
install diloco on them and measure them. Exits with 1 if anything is flagged.

examples:
  diloco doctor
  diloco doctor +experiment=single_gpu --syncer hub.example.org:7447 --secrets secrets/
  diloco doctor +experiment=rented_gpus 'topology.pools.big.hosts=[ubuntu@203.0.113.7]'
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.table import Table

from diloco_cli.cli.arguments import COMPOSING, JSON, Argument, Options, flag
from diloco_cli.cli.config.compose import compose_spec
from diloco_cli.errors import InputError, warn
from diloco_cli.launch.cluster.ssh.health_checks import Examination
from diloco_cli.plan.budget import lacks_data_for_its_budget
from diloco_cli.plan.planner import Planner
from diloco_cli.plan.recipe import with_trial_recipe
from diloco_cli.plan.schema import Plan
from diloco_cli.report.console import plain_console
from diloco_cli.spec.hardware import GIB
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.paths import location_of
from diloco_cli.transport.security import Security
from diloco_cli.wording import one_of
from diloco_cli.worker.health.health_check import Findings, HealthCheckRequest, examine

ARGUMENTS = (
    *COMPOSING,
    Argument("--pool", help="which of the run's pools this machine is in; default: the first, or over SSH all"),
    flag("--quick", help="only each device's matrix products and memory"),
    Argument("--syncer", metavar="HOST:PORT", help="also time the link to this syncer, which must be live"),
    Argument("--secrets", metavar="DIR", type=Path, help="with the token and certificate.pem of its run"),
    flag("--new-baseline", help="replace the baseline by these figures"),
    JSON,
)


def run(options: Options) -> int:
    spec = compose_spec(options.overrides, options.config_dir, options.config_name, needed=())
    if lacks_data_for_its_budget(spec):
        spec = _as_a_long_run(spec)
    if options.pool and options.pool not in spec.pools:
        raise InputError(f"--pool {options.pool} must be {one_of(spec.pools)}.")
    pools = [options.pool] if options.pool else list(spec.pools)
    plan = Planner(spec).plan()
    if spec.platform.lists_machines:
        return _over_ssh(spec, plan, pools, options)

    findings = examine(_request(spec, pools[0], options))
    findings.flags += _shortfalls(plan, pools[0], findings)
    if options.json:
        print(json.dumps(_as_json(findings)))
    else:
        _show(findings)
    return 1 if findings.flags else 0


def _as_a_long_run(spec: RunSpec) -> RunSpec:
    """Returns the spec with a made-up budget, so that machines can be measured before there is any data."""
    spec = with_trial_recipe(spec).with_budget_pinned()
    return spec.with_values("checkpoint", milestone_tokens=None)  # those of a made-up budget could fill any disk


def _over_ssh(spec: RunSpec, plan: Plan, pools: list[str], options: Options) -> int:
    """Measures the machines of these pools, sets up the syncer's host too, and returns the exit code."""
    pool_of = {host: pool for pool in pools for host in spec.pools[pool].machines}
    without_a_run = spec.with_values("run", dir=None)  # an island uses its own disk
    requests: dict[str, HealthCheckRequest | None] = {spec.syncer_host: None} if spec.syncer_host else {}
    requests |= {host: _request(without_a_run, pool, options) for host, pool in pool_of.items()}
    if not requests:
        raise InputError("No pool lists any hosts. To measure this machine, use platform=local.")

    examination = Examination(spec, requests)
    for early_flag in examination.look_over(tests_port=not options.syncer):  # a live syncer has the port
        warn(early_flag)  # at once, since an install takes minutes that are billed
    by_host = examination.measure()
    for host, pool in pool_of.items():
        by_host[host].flags += _shortfalls(plan, pool, by_host[host])
    flags = [warning for findings in by_host.values() for warning in findings.flags]

    if options.json:
        hosts = {host: _as_json(findings) for host, findings in by_host.items()}
        print(json.dumps({"hosts": hosts, "flags": flags}))
    else:
        for host, findings in by_host.items():
            print(f"\n{host}")
            _show(findings)
    return 1 if flags else 0


def _request(spec: RunSpec, pool: str, options: Options) -> HealthCheckRequest:
    security = Security.without_spec(options.secrets and location_of(options.secrets)) if options.syncer else None
    config = spec.model_dump(mode="json")
    return HealthCheckRequest(config, pool, options.quick, options.new_baseline, options.syncer, security)


def _shortfalls(plan: Plan, pool: str, findings: Findings) -> Iterator[str]:
    """Yields a flag for each reading of memory or bandwidth that is below what the plan needs."""
    pool_plan = next((planned for planned in plan.pools if planned.name == pool), plan.pools[0])
    needs = {"memory": pool_plan.bytes_per_device / GIB, "up": plan.gbps_per_island, "down": plan.gbps_per_island}
    for reading in findings.readings:
        needed = needs.get(reading.measure, 0)
        if reading.value < needed:
            yield f"{reading.key} is at {reading.value:.3g} {reading.unit}, and the run needs {needed:.3g}."


def _as_json(findings: Findings) -> dict[str, Any]:
    rows = [reading._asdict() | {"baseline": findings.baseline.get(reading.key)} for reading in findings.readings]
    return {"readings": rows, "flags": findings.flags, "baseline_file": findings.baseline_file}


def _show(findings: Findings) -> None:
    table = Table("", "", "measured", "of baseline", box=None, pad_edge=False, header_style="dim")
    for reading in findings.readings:
        usual = findings.baseline.get(reading.key)
        share = f"{reading.value / usual:.0%}" if usual else ""
        table.add_row(reading.subject, reading.measure, f"{reading.value:.3g} {reading.unit}", share)
    if findings.readings:
        plain_console().print(table)
    if findings.has_saved_baseline:
        print(f"Saved a baseline in {findings.baseline_file}.")
    print("\n".join(findings.flags or ["Nothing is flagged."]))
