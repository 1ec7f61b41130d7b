"""The program that a machine's syncer and islands are forked from: see `worker.fork_server`."""

import os
import sys

from diloco_cli import cli
from diloco_cli.cli.main import load, main
from diloco_cli.worker import fork_server


def _prepare(request: fork_server.ForkRequest) -> None:
    """Sets Numba up before a syncer is forked.

    That is most of a syncer's start. Done here, it also serves every shard and successor.
    """
    if request.arguments[0] == "syncer":
        load("syncer")
        from diloco_cli.syncer.fused_kernel import checksum_of

        checksum_of(memoryview(b""))  # the first call of any kernel loads Numba's compiler


if __name__ == "__main__":
    os.environ["SPT_NOENV"] = "1"  # otherwise a title overwrites what `ps e` and /proc show of the environment
    from setproctitle import setproctitle

    setproctitle("diloco fork-server")
    load("island")
    request = fork_server.serve(int(sys.argv[1]), _prepare)
    setproctitle(" ".join(["diloco", *request.arguments]).encode(errors="replace").decode())
    cli.started_at = request.asked
    sys.argv[1:] = request.arguments
    main()
