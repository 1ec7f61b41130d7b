"""Simulate a run's fleet in virtual time, beside elastic and plain data-parallel training on the same chips.

examples:
  diloco simulate +experiment=gemma12b simulate.preempt_hours=6
  diloco simulate -m +experiment=paper_goodput simulate.islands=1,4,16
  diloco simulate simulate.chips=1200000 simulate.step_seconds=1 simulate.restart_seconds=20 simulate.tape=true
"""

from diloco_cli.cli.arguments import COMPOSING, JSON, MULTIRUN, Options
from diloco_cli.cli.config.sweep_space import as_json, composed_points
from diloco_cli.errors import InputError

ARGUMENTS = *COMPOSING, MULTIRUN, JSON


def run(options: Options) -> int:
    points = composed_points(options)
    if len(points) > 1 and any(spec.simulate.tape and spec.run.dir for _, spec in points):
        raise InputError("The tapes of a sweep cannot share one run.dir. Leave it unset.")

    # Imported late, so that a bad config is refused without waiting for them.
    from diloco_cli.launch.simulation import simulate
    from diloco_cli.report import simulation
    from diloco_cli.report.console import plain_console

    results = [(varied, simulate(spec)) for varied, spec in points]
    if options.json:
        print(as_json(results, options.multirun))
    elif options.multirun:
        plain_console().print(simulation.compare(results))
    else:
        _, result = results[0]
        plain_console().print(simulation.render(result))
    return 0
