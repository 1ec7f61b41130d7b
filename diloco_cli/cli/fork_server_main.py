"""The program that a machine's syncer and islands are forked from: see `worker.fork_server`."""

import os
import sys

from diloco_cli import cli
from diloco_cli.cli.main import load, main
from diloco_cli.worker import fork_server

if __name__ == "__main__":
    os.environ["SPT_NOENV"] = "1"  # or a title overwrites what `ps e` and /proc show of the environment
    from setproctitle import setproctitle

    setproctitle("diloco fork-server")
    load("island")  # what a syncer needs beyond that would only take up memory in islands
    request = fork_server.serve(int(sys.argv[1]))
    setproctitle(" ".join(["diloco", *request.arguments]).encode(errors="replace").decode())
    cli.started_at, sys.argv[1:] = request.asked, request.arguments
    main()
