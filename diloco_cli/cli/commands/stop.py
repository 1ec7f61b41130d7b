"""`diloco stop`."""

from diloco_cli.cli import arguments as shared
from diloco_cli.launch.operations import stop
from diloco_cli.report.sentences import conclusion
from diloco_cli.store.directory import RunDirectory

_DESCRIPTION = """\
Have a run save and stop, and wait until it has. Whatever it has in a cluster is then removed.

example:
  diloco stop runs/mine"""


def run(arguments: list[str]) -> int:
    shared.add_run(parser := shared.parser("stop", _DESCRIPTION))
    directory = RunDirectory(parser.parse_args(arguments).run)
    if (summary := stop(directory, directory.read_spec())) is None:
        print(f"The run in {directory.path} is not running.")
        return 0
    print(conclusion(summary))
    return int(summary["state"] == "failed")
