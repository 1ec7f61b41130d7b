"""Serve a run's live figures to Prometheus, at /metrics, until Ctrl-C. It goes on across the run's end and a resume.
The figures are those of `diloco status --json`, and their names begin with diloco_.

examples:
  diloco metrics runs/mine
  diloco metrics gs://bucket/runs/mine --port 9000 --host 0.0.0.0
  diloco metrics runs/mine --once
"""

from prometheus_client import CollectorRegistry, generate_latest, start_http_server

from diloco_cli.cli.arguments import RUN, Argument, Options, flag
from diloco_cli.errors import InputError
from diloco_cli.launch.following import reports_without_end
from diloco_cli.report.prometheus import RunCollector
from diloco_cli.store.directory import RunDirectory
from diloco_cli.transport.addresses import with_port

ARGUMENTS = (
    RUN,
    Argument("--port", type=int, default=9447, metavar="N", help="default: 9447; 0 takes any free one"),
    Argument("--host", default="127.0.0.1", help="the address to listen on, with no password; default: 127.0.0.1"),
    flag("--once", help="print the metrics, and exit"),
)


def run(options: Options) -> int:
    directory = RunDirectory(options.run)
    reports = reports_without_end(directory)
    # A name from the command line may hold bytes that are no text.
    name = str(directory.read_settings().run.name).encode(errors="backslashreplace").decode()
    collector = RunCollector(name, next(reports))
    registry = CollectorRegistry()
    registry.register(collector)
    if options.once:
        print(generate_latest(registry).decode(), end="")
        return 0

    try:
        server, _ = start_http_server(options.port, options.host, registry)
    except (OSError, OverflowError) as error:
        address = with_port(options.host, options.port)
        raise InputError(f"{address} cannot be listened on ({error}). Choose another --port or --host.") from None
    print(f"Serving http://{with_port(options.host, server.server_port)}/metrics", flush=True)
    for report in reports:
        collector.report = report
    return 0
