"""What the `syncer` and `island` commands share."""

import argparse
import os
from pathlib import Path

from diloco_cli.errors import InputError
from diloco_cli.launch import lifeline
from diloco_cli.launch.children import TOKEN_VARIABLE
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory


def parser(command: str, description: str) -> argparse.ArgumentParser:
    epilog = f"The syncer and its islands must have the same secret in {TOKEN_VARIABLE}."
    result = argparse.ArgumentParser(f"diloco {command}", description=description, epilog=epilog)
    result.add_argument("run", metavar="RUN", type=Path, help="the run's directory")
    result.add_argument("--lifeline", metavar="FD", type=int, help="exit once this inherited pipe closes")
    return result


def enter(options: argparse.Namespace) -> tuple[RunDirectory, RunSpec, str]:
    """The run, its spec and its token."""
    if options.lifeline is not None:
        lifeline.hold(options.lifeline)
    run = RunDirectory(options.run)
    spec = run.read_spec()
    if not (token := os.environ.get(TOKEN_VARIABLE)) or not (token.isascii() and token.isprintable()):
        raise InputError(f"{TOKEN_VARIABLE} must hold the run's secret, in printable ASCII.")
    return run, spec, token
