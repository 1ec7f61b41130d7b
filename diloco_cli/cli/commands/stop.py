"""Have a run save and stop, and wait until it has. Whatever it has in a cluster is then removed.

example:
  diloco stop runs/mine
"""

from diloco_cli.cli.arguments import RUN, Options
from diloco_cli.launch.stopping import stop
from diloco_cli.report.sentences import conclusion
from diloco_cli.store.directory import RunDirectory

ARGUMENTS = [RUN]


def run(options: Options) -> int:
    directory = RunDirectory(options.run)
    summary = stop(directory, directory.read_settings())
    if summary is None:
        print(f"The run in {directory.path} is not running.")
        return 0
    print(conclusion(summary))
    return int(summary["state"] == "failed")
