"""What the `syncer` and `island` commands share."""

import argparse
from pathlib import Path

from diloco_cli.transport.security import TOKEN_VARIABLE


def parser(command: str, description: str) -> argparse.ArgumentParser:
    epilog = f"The run's token is read from {TOKEN_VARIABLE}, or else from RUN/secrets/token."
    result = argparse.ArgumentParser(f"diloco {command}", description=description, epilog=epilog)
    result.add_argument("run", metavar="RUN", type=Path, help="the run's directory")
    result.add_argument("--lifeline", metavar="FD", type=int, help="exit once this inherited pipe closes")
    return result
