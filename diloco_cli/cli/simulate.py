"""`diloco simulate`."""

import msgspec

from diloco_cli.cli import sweeps
from diloco_cli.cli.arguments import add_json, composing
from diloco_cli.cli.compose import compose_spec
from diloco_cli.errors import InputError, collecting

_DESCRIPTION = """\
Simulate a run's fleet in virtual time, beside elastic and plain data-parallel training on the same chips.

examples:
  diloco simulate +experiment=gemma12b simulate.preempt_hours=6
  diloco simulate -m +experiment=paper_goodput simulate.islands=1,4,16
  diloco simulate simulate.chips=1200000 simulate.step_seconds=1 simulate.restart_seconds=20 simulate.tape=true"""


def run(arguments: list[str]) -> int:
    parser = composing("simulate", _DESCRIPTION)
    parser.add_argument("-m", "--multirun", action="store_true", help="one for each combination of values")
    add_json(parser)
    options = parser.parse_intermixed_args(arguments)
    points, specs = sweeps.points(options.overrides) if options.multirun else [(options.overrides, [])], []
    with collecting() as problems:
        for overrides, _ in points:
            with problems.noting():
                specs.append(compose_spec(overrides, options.config_dir, options.config_name, needed=()))
    if len(specs) > 1 and any(spec.simulate.tape and spec.run.dir for spec in specs):
        raise InputError("The tapes of a sweep cannot share one run.dir. Leave it unset.")

    # Imported late, so that a bad config is refused without waiting for them.
    from diloco_cli.launch.simulation import simulate
    from diloco_cli.report import simulation
    from diloco_cli.report.display import plain_console

    results = [(varied, simulate(spec)) for (_, varied), spec in zip(points, specs, strict=True)]
    if options.json:
        rows = [{"overrides": varied} | msgspec.to_builtins(result) for varied, result in results]
        print(msgspec.json.encode(rows if options.multirun else results[0][1]).decode())
    else:
        plain_console().print(simulation.compare(results) if options.multirun else simulation.render(results[0][1]))
    return 0
