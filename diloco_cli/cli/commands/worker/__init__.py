"""The commands that run one process of a run, and the arguments that they share."""

import argparse
from pathlib import Path

from diloco_cli.cli import arguments
from diloco_cli.transport.security import TOKEN_VARIABLE


def parser(command: str, description: str) -> argparse.ArgumentParser:
    result = arguments.parser(command, description)
    about = f"in place of RUN/secrets/; {TOKEN_VARIABLE} takes precedence"
    result.add_argument("--secrets", metavar="DIR", type=Path, help=about)
    result.add_argument("--lifeline", metavar="FD", type=int, help="exit once this inherited pipe closes")
    return result
