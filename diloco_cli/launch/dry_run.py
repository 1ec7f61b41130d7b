"""`dry_run`: prints the plan, compiles each kind of island, and says whether the run fits."""

from collections.abc import Callable

from diloco_cli.errors import refuse
from diloco_cli.launch.preparation.pairings import check_pairings, missing_source
from diloco_cli.launch.preparation.preflight import check_plugins
from diloco_cli.plan.compile_process import check_compiler, compile_shape, footprint
from diloco_cli.plan.planner import Planner
from diloco_cli.plan.recipe import with_trial_recipe
from diloco_cli.plan.schema import PoolPlan
from diloco_cli.report import compiled as compiled_report
from diloco_cli.report import plan as plan_report
from diloco_cli.report.console import plain_console
from diloco_cli.spec.run import RunSpec
from diloco_cli.worker.devices import cpu_devices, raised_count

_OVERRUN = 1.1  # a program that the compiler refuses is assumed to need at least this many times the capacity

Say = Callable[[str], None]


def dry_run(spec: RunSpec) -> int:
    """Returns the exit code 0 if every pool compiles and fits, and else raises an InputError with the remedies."""
    check_compiler(spec)
    check_pairings(spec)
    check_plugins(with_trial_recipe(spec))
    planner = Planner(spec)
    spec = planner.spec
    console = plain_console()
    plan = planner.plan()
    console.print(plan_report.render(spec, plan), "", sep="\n")

    def say(line: str) -> None:
        console.print(line, soft_wrap=True)

    problems = []
    for names, pool in plan_report.alike(plan).items():
        is_for_its_chips = spec.dry_run == planner.shapes[pool.name].chip.platform
        check = _check_on_its_chips if is_for_its_chips else _check_on_fake_devices
        problems += check(spec, planner, names, pool, say)
    refuse(problems)
    say("The run compiles and fits. Nothing was started or written.")
    needed_to_start = missing_source(spec)
    if needed_to_start:
        say(f"To start it: {needed_to_start}")
    return 0


def _check_on_its_chips(spec: RunSpec, planner: Planner, names: str, pool: PoolPlan, say: Say) -> list[str]:
    """Compiles with the chips' own compiler, which decides whether the pool fits. Returns the pool's problems."""
    shape = planner.shapes[pool.name]
    compiler = f"{shape.chip.platform.upper()} compiler"
    say(f"Compiling {names} for {shape.devices} {shape.chip.name} devices ({shape.mesh}).")
    outcome = compile_shape(spec, shape, for_its_chips=True, environment=cpu_devices(1))
    if outcome.out_of_memory:
        needed = max(pool.bytes_per_device, int(pool.capacity_bytes * _OVERRUN))
        return [f"The {compiler} refuses {outcome.out_of_memory}.", planner.remedy(pool, needed)]
    needed = footprint(spec, shape, outcome)
    say(compiled_report.programs(outcome))
    say(compiled_report.memory(needed, pool))
    for line in compiled_report.collectives(outcome, shape.microbatches):
        say(line)
    return [planner.remedy(pool, needed, f"the {compiler}")] if needed > pool.capacity_bytes else []


def _check_on_fake_devices(spec: RunSpec, planner: Planner, names: str, pool: PoolPlan, say: Say) -> list[str]:
    """Compiles for fake CPU devices, and lets the plan decide whether the pool fits. Returns the pool's problems."""
    shape = planner.shapes[pool.name]
    for line in raised_count(shape.devices):
        say(line)
    say(f"Compiling {names} for {shape.devices} fake CPU devices ({shape.mesh}).")
    outcome = compile_shape(spec, shape, for_its_chips=False, environment=cpu_devices(shape.devices))
    say(compiled_report.programs(outcome))
    say("  The CPU compiler's memory figures say little about other chips, so the estimate decides what fits.")
    return [] if pool.fits else [planner.remedy(pool, pool.bytes_per_device)]
