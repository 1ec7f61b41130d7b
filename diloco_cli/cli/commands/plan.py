"""Estimate a run's size, memory, traffic and cost. Needs no accelerator, and data only for train.epochs.

examples:
  diloco plan +experiment=gemma12b
  diloco plan +experiment=gemma12b compression=bf16 --json
  diloco plan -m +experiment=gemma12b compression=int4,int8 method.period=24,48
"""

import sys

from diloco_cli.cli.arguments import COMPOSING, JSON, MULTIRUN, Options
from diloco_cli.cli.config.sweep_space import as_json, composed_points
from diloco_cli.errors import collecting

ARGUMENTS = *COMPOSING, MULTIRUN, JSON


def run(options: Options) -> int:
    points = composed_points(options)

    # Imported late, so that a bad config is refused without waiting for them.
    from diloco_cli.launch.preparation.pairings import check_pairings, missing_source
    from diloco_cli.plan.planner import Planner
    from diloco_cli.report.console import plain_console
    from diloco_cli.report.plan import compare, render

    with collecting() as problems:
        for _, spec in points:
            with problems.noting():
                check_pairings(spec)
    console = plain_console()
    planners = [(varied, Planner(spec)) for varied, spec in points]
    plans = [(varied, planner.plan()) for varied, planner in planners]
    if options.json:
        print(as_json(plans, options.multirun))
    elif options.multirun:
        console.print(compare(plans))
    else:
        _, plan = plans[0]
        _, planner = planners[0]
        console.print(render(planner.spec, plan))
        console.print("\n".join(plan.remedies) or "The run fits.", soft_wrap=True)

    # Programs read the JSON and a sweep's table, so the notes stay out of those.
    stream = sys.stderr if options.json or options.multirun else sys.stdout
    notes = dict.fromkeys(missing_source(spec) for _, spec in points)
    for note in filter(None, notes):
        print(f"To start it: {note}", file=stream)
    return 0
