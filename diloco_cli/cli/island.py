"""`diloco island`."""

from diloco_cli.cli import child
from diloco_cli.errors import InputError
from diloco_cli.spec.wording import one_of
from diloco_cli.store.events import EventWriter


def run(arguments: list[str]) -> int:
    parser = child.parser("island", "Run one island of a run.")
    parser.add_argument("--name", required=True, help="which island this is, such as island-0")
    parser.add_argument("--syncer", metavar="HOST:PORT", help="default: the address in the run's directory")
    options = parser.parse_args(arguments)
    directory, spec, token = child.enter(options)
    islands = {island.name: island for island in spec.islands}
    if options.name not in islands:
        raise InputError(f"--name={options.name} is not an island of this run. Use {one_of(islands)}.")
    if directory.read_summary():
        print(f"The run in {directory.path} has ended.")
        return 0
    from diloco_cli.island.process import Island

    with EventWriter(directory.events, options.name) as events:
        island = Island(directory, spec, islands[options.name], events)
        island.train(lambda: options.syncer or directory.read_address(), token)
    return 0
