"""`diloco simulate`: the run and its data-parallel baselines, at the detail that suits it."""

import msgspec

from diloco_cli.errors import InputError
from diloco_cli.launch.preparation.resolving import placed
from diloco_cli.plan import scenarios
from diloco_cli.plan.budget import with_epoch_measured
from diloco_cli.plan.planner import Planner
from diloco_cli.simulate.membership_level import MembershipSimulation
from diloco_cli.simulate.protocol_level import ProtocolSimulation
from diloco_cli.simulate.scenario import Scenario, SimulationResult
from diloco_cli.spec.checks.methods import require_syncer
from diloco_cli.spec.faults import corrupts_steps
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory, unused_path
from diloco_cli.store.history.tape import open_tape

_FEW_STEPS = 20_000  # up to this many steps of all islands together, the protocol is simulated within seconds


def simulate(spec: RunSpec) -> SimulationResult:
    """Simulates the run, and data-parallel training on the same chips. With `simulate.tape`, it writes a tape."""
    spec = scenarios.with_simulated_islands(with_epoch_measured(spec)).with_devices_settled()
    planner = Planner(spec)
    scenario = planner.scenario()
    traffic = planner.traffic
    run = None
    detail = _detail(scenario)

    if spec.simulate.tape:
        run = RunDirectory(spec.run.dir or unused_path())
        run.check_unused()
        stored = placed(spec, run.path)
        run.create(stored)
        with open_tape(run, stored, is_simulated=True) as tape:
            outcome = ProtocolSimulation(scenario, tape.note).run()
    elif detail == "protocol":
        outcome = ProtocolSimulation(scenario).run()
    else:
        outcome = MembershipSimulation.of(scenario).run()

    elastic = MembershipSimulation.of(scenarios.as_data_parallel(scenario, traffic, is_elastic=True)).run()
    plain = MembershipSimulation.of(scenarios.as_data_parallel(scenario, traffic, is_elastic=False)).run()
    return SimulationResult(
        **msgspec.structs.asdict(outcome),
        chips=round(sum(unit.chips for unit in scenario.active)),
        islands=spec.active_slots,
        detail=detail,
        elastic_data_parallel=elastic,
        data_parallel=plain,
        tape=str(run.path) if run else None,
    )


def _detail(scenario: Scenario) -> str:
    """Returns the level to simulate at, "protocol" or "membership". Refuses chaos that cannot be simulated."""
    spec = scenario.spec
    active = scenario.active
    has_chaos = bool(spec.chaos.faults or spec.chaos.every_seconds)
    if has_chaos:
        require_syncer(spec, "has no protocol, on which chaos is simulated. Use chaos=none")
    if corrupts_steps(spec.chaos):
        raise InputError("A simulation has no model for chaos.faults to corrupt. Use diloco train platform=virtual.")
    if spec.simulate.detail != "auto":
        return spec.simulate.detail

    steps = spec.budget / min(unit.step_tokens for unit in active)
    if scenario.horizon:
        steps = sum(scenario.horizon / unit.step_seconds for unit in active)
    is_short = spec.method.has_syncer and steps <= _FEW_STEPS
    return "protocol" if has_chaos or spec.simulate.tape or is_short else "membership"
