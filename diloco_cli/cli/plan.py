"""`diloco plan`."""

import msgspec

from diloco_cli.cli.arguments import add_json, composing
from diloco_cli.cli.compose import compose_spec

_DESCRIPTION = """\
Estimate a run's size, memory, traffic and cost. Needs no accelerator and no data.

examples:
  diloco plan +experiment=gemma12b
  diloco plan +experiment=gemma12b compression=bf16 --json"""


def run(arguments: list[str]) -> int:
    parser = composing("plan", _DESCRIPTION)
    add_json(parser)
    options = parser.parse_intermixed_args(arguments)
    spec = compose_spec(options.overrides, options.config_dir, options.config_name, needed=())

    # Imported late, so that a bad config is refused without waiting for them.
    from diloco_cli.plan.planner import Planner
    from diloco_cli.report.display import plain_console
    from diloco_cli.report.plan import render

    plan = Planner(spec).plan()
    if options.json:
        print(msgspec.json.encode(plan).decode())
        return 0
    console = plain_console()
    console.print(render(spec, plan))
    console.print("\n".join(plan.remedies) or "The run fits.", soft_wrap=True)
    return 0
