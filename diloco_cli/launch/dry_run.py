"""`dry_run`: prints the plan, compiles each kind of island, and says whether the run fits."""

from diloco_cli.errors import refuse
from diloco_cli.launch.prepare import check_plugins
from diloco_cli.plan.compile_process import Footprint, check_compiler, compile_shape, footprint
from diloco_cli.plan.memory import DeviceMemory
from diloco_cli.plan.planner import Planner
from diloco_cli.report import plan as plan_report
from diloco_cli.report.console import plain_console
from diloco_cli.spec.run import RunSpec
from diloco_cli.wording import gibibytes
from diloco_cli.worker.devices import cpu_devices, raised_count

_OVERRUN = 1.1  # taken for how far over the capacity a program is, when the compiler refuses it


def dry_run(spec: RunSpec) -> int:
    check_compiler(spec)
    check_plugins(spec)
    planner, console = Planner(spec), plain_console()
    plan = planner.plan()
    console.print(plan_report.render(spec, plan), "", sep="\n")

    def say(line: str) -> None:
        console.print(line, soft_wrap=True)

    problems = []
    for names, pool in plan_report.alike(plan).items():
        shape = planner.shapes[pool.name]
        for_tpu = spec.dry_run == "tpu" and shape.chip.platform == "tpu"
        for line in () if for_tpu else raised_count(shape.devices):
            say(line)
        target = f"{shape.devices} {shape.chip.name} devices" if for_tpu else f"{shape.devices} fake CPU devices"
        say(f"Compiling {names} for {target} ({shape.mesh}).")
        outcome = compile_shape(spec, shape, for_tpu, cpu_devices(1 if for_tpu else shape.devices))
        if outcome.out_of_memory:
            needed = max(pool.bytes_per_device, int(pool.capacity_bytes * _OVERRUN))
            problems += [f"The TPU compiler refuses {outcome.out_of_memory}.", planner.remedy(pool, needed)]
            continue
        seconds = sum(program.seconds for program in outcome.programs.values())
        say(f"  {len(outcome.programs)} programs compiled in {seconds:.0f} s, with {outcome.kernel} attention.")
        if for_tpu:
            compiled = footprint(outcome, estimate := DeviceMemory(**pool.memory))
            needed = compiled.total
            say(_comparison(compiled, estimate))
        else:
            needed = pool.bytes_per_device
            say("  The CPU compiler's memory figures say little about other chips, so the estimate decides what fits.")
        if needed > pool.capacity_bytes:
            problems.append(planner.remedy(pool, needed, "the TPU compiler" if for_tpu else "the estimate"))
    refuse(problems)
    say("The run compiles and fits. Nothing was started or written.")
    return 0


def _comparison(compiled: Footprint, estimate: DeviceMemory) -> str:
    pairs = {"The step": (compiled.step, estimate.of_the_step), "In all": (compiled.total, sum(estimate))}
    return "\n".join(
        f"  {what}: {gibibytes(figure)} GiB by the compiler, {gibibytes(guess)} estimated ({guess / figure - 1:+.0%})."
        for what, (figure, guess) in pairs.items()
    )
