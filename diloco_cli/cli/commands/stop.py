"""Have a run save and stop, and wait until it has. Whatever it has in a cluster is then removed.

example:
  diloco stop runs/mine
"""

from diloco_cli.cli.arguments import RUN, Options
from diloco_cli.launch.stopping import remind_of_idle_machines, stop
from diloco_cli.report.sentences import conclusion
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.personal import submitted

ARGUMENTS = [RUN]


def run(options: Options) -> int:
    directory = RunDirectory(options.run)
    spec = submitted.read_settings(directory)
    summary = stop(directory, spec)
    print(conclusion(summary) if summary else f"The run in {directory.path} is not running.")
    remind_of_idle_machines(spec)
    return 1 if summary and summary["state"] == "failed" else 0
