"""Take one island out of a live run. Its last steps are merged, its data goes to the others, and it is not started
again. No other island waits. It is refused if the rest would be fewer than failure.quorum.

example:
  diloco leave runs/mine island-2
"""

from diloco_cli.cli.arguments import RUN, Argument, Options
from diloco_cli.launch.leaving import leave
from diloco_cli.store.directory import RunDirectory

ARGUMENTS = RUN, Argument("island", metavar="ISLAND", help="its name, as `diloco status` shows it")


def run(options: Options) -> int:
    directory = RunDirectory(options.run)
    print(leave(directory, directory.read_settings(), options.island))
    return 0
